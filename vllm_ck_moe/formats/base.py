"""What an adapter says about one of vLLM's MoE methods. The base class is the adapter for 16-bit weights."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

import ck_moe
from vllm_ck_moe.activations import ActivationSpec

MATRICES = ("w13", "w2")
_LARGEST_ADVISED_TP = 16


class Format:
    """Built from a fresh method, before its weights exist. Raises ValueError if the kernels cannot run it.

    A matrix's parameters are named by a suffix after "w13_" or "w2_".
    """

    scheme: ck_moe.Scheme | None = None
    values = "weight"
    scales: str | None = None
    zeros: str | None = None
    holds_biases = True
    takes_pushes = True  # whether a running layer can lend its parameters back to vLLM's loader

    def __init__(self, method: Any) -> None:
        self.moe: FusedMoEConfig = method.moe

    @property
    def interleaved(self) -> bool:
        return ActivationSpec(self.moe.activation.value).interleaved

    def padded_sizes(self, hidden: int, intermediate: int) -> tuple[int, int]:
        """The padding that loading needs. The kernels need none."""
        return hidden, intermediate

    def create_weights(self, layer: RoutedExperts, create_stock: Callable[[], None]) -> None:
        create_stock()

    def before_loading(self, param: torch.Tensor, loaded: torch.Tensor, shard_id: str) -> torch.Tensor:
        """A checkpoint's tensor, as vLLM's loader must see it."""
        return loaded

    def take(self, layer: RoutedExperts, matrix: str) -> torch.Tensor | ck_moe.Quantized:
        """The loaded matrix for `prepare_experts`, in the memory that it has. The parameters are spent after this."""
        values = self.parameter(layer, matrix, self.values)
        if self.scales is None:
            return values
        return ck_moe.Quantized(values, self.kernel_scales(matrix, self.parameter(layer, matrix, self.scales)))

    def kernel_scales(self, matrix: str, loaded: torch.Tensor) -> torch.Tensor:
        """A parameter of scales in the shape that `Quantized` has."""
        return loaded

    def loaded_scales(self, matrix: str, scales: torch.Tensor) -> torch.Tensor:
        """The inverse of `kernel_scales`."""
        return scales

    def tidy(self, layer: RoutedExperts, matrix: str) -> None:
        """Deal with the loaded parameters that no kernel reads."""

    @staticmethod
    def parameter(layer: RoutedExperts, matrix: str, suffix: str | None) -> torch.Tensor:
        return getattr(layer, f"{matrix}_{suffix}").data

    def check_hidden(self, step: int) -> None:
        if self.moe.hidden_dim % step:
            raise ValueError(f"the hidden size {self.moe.hidden_dim} is no multiple of the {step} that share a scale")

    def check_cut(self, step: int) -> None:
        """Each rank's share of the intermediate size must be a multiple of `step`."""
        whole, share = self.moe.intermediate_size, self.moe.intermediate_size_per_partition
        if whole % step:
            raise ValueError(f"the intermediate size {whole} is no multiple of {step}, which its scales need")
        if share % step:
            sizes = ", ".join(str(size) for size in range(1, _LARGEST_ADVISED_TP + 1) if whole // step % size == 0)
            raise ValueError(
                f"each of {self.moe.tp_size} ranks gets {share} of the intermediate size {whole}, and its scales need "
                f"a multiple of {step}; use --enable-expert-parallel, or one of these tensor-parallel sizes: {sizes}"
            )
