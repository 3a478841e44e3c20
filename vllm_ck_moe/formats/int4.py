"""int4 weights in groups, with 16-bit activations. Each tool packs its codes in an order of its own."""

import math
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.utils import retire_parameter

import ck_moe
from vllm_ck_moe.formats.base import Format


def _codes(words: torch.Tensor) -> torch.Tensor:
    """A byte for each code along the last axis, from the lowest bits of a word up."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def _awq_codes(words: torch.Tensor) -> torch.Tensor:
    """An AWQ word holds its four even codes, then the four odd ones."""
    return _codes(words).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)


class Int4(Format):
    """The defaults are for rows that are already packed as `Quantized` wants them, and zeros packed down the rows."""

    values, scales, zeros = "qweight", "scales", "qzeros"
    takes_pushes = False

    def __init__(self, method: Any, bits: int, group: int, zero_points: bool) -> None:
        super().__init__(method)
        if bits != 4:
            raise ValueError(f"{bits}-bit integer weights with 16-bit activations")
        if group not in (32, 64, 128):
            raise ValueError(f"int4 groups must be 32, 64 or 128 wide, not {group if group > 0 else 'a whole row'}")
        group = self._loaded_group(group)
        self.check_hidden(group)
        self.check_cut(group)
        self._zero_points = zero_points
        self.scheme = ck_moe.Scheme("int4", (1, group), (1, group), self.moe.in_dtype, zero_points)

    def _loaded_group(self, group: int) -> int:
        return group

    def take(self, layer: RoutedExperts, matrix: str) -> ck_moe.Quantized:
        scales = self.kernel_scales(matrix, self.parameter(layer, matrix, self.scales))
        zeros = self._zeros(self.parameter(layer, matrix, self.zeros)) if self._zero_points else None
        return ck_moe.Quantized(
            self._values(self.parameter(layer, matrix, self.values), scales.shape[1]), scales, zeros
        )

    def _values(self, words: torch.Tensor, rows: int) -> torch.Tensor:
        return words.view(torch.uint8)

    def _zeros(self, words: torch.Tensor) -> torch.Tensor:
        return _codes(words.mT).mT

    def tidy(self, layer: RoutedExperts, matrix: str) -> None:
        # The kernels find the zeros among the scales. This memory is kept for a reload, in a shape that no loader fits.
        if (zeros := getattr(layer, name := f"{matrix}_{self.zeros}", None)) is not None:
            zeros.data = zeros.data.flatten()
            retire_parameter(layer, name)


class CompressedInt4(Int4):
    values, scales, zeros = "weight_packed", "weight_scale", "weight_zero_point"

    def __init__(self, method: Any) -> None:
        if method.weight_quant.type != "int":
            raise ValueError(f"vLLM reads these {method.weight_quant.type} weights as integers")
        if method.weight_quant.actorder == "group":
            raise ValueError("activation reordering")
        super().__init__(method, method.num_bits, method.group_size, not method.symmetric)


class MoeWna16(Int4):
    """GPTQ and AWQ in sizes that Marlin refuses. vLLM's loader repacks them, and adds GPTQ's 1 to the zeros."""

    holds_biases = False

    def __init__(self, method: Any) -> None:
        config, parallel = method.quant_config, method.moe.moe_parallel_config
        if config.has_zp and config.full_config.get("checkpoint_format") == "gptq_v2":
            raise ValueError("vLLM's loader shifts the zero points of a gptq_v2 checkpoint")
        if config.has_zp and (parallel.use_ep or parallel.dp_size * parallel.pcp_size > 1):
            raise ValueError("vLLM's loader shards these zero points for tensor parallelism only")
        super().__init__(method, config.weight_bits, config.group_size, config.has_zp)

    def _loaded_group(self, group: int) -> int:
        """The loader repeats the scales of groups that a rank's share cuts through."""
        return max(32, math.gcd(group, self.moe.hidden_dim, self.moe.intermediate_size_per_partition))


class _DepthFirst(Int4):
    """Parameters that are [experts, depth, rows]."""

    def kernel_scales(self, matrix: str, loaded: torch.Tensor) -> torch.Tensor:
        return loaded.mT

    def _values(self, words: torch.Tensor, rows: int) -> torch.Tensor:
        values = words.view(torch.uint8).view(len(words), rows, -1)
        for source, target in zip(words, values, strict=True):  # in place, so only one expert is ever copied
            target.copy_(self._transposed(source))
        return values

    def _transposed(self, words: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class Gptq(_DepthFirst):
    def __init__(self, method: Any) -> None:
        config = method.quant_config
        if config.desc_act:
            raise ValueError("activation reordering")
        if not config.is_sym:
            raise ValueError("vLLM's GPTQ method is for symmetric weights")
        super().__init__(method, config.weight_bits, config.group_size, zero_points=False)

    def _transposed(self, words: torch.Tensor) -> torch.Tensor:
        return words.T.contiguous().view(torch.uint8)

    def tidy(self, layer: RoutedExperts, matrix: str) -> None:
        super().tidy(layer, matrix)
        # The method makes room for biases in case the checkpoint has any.
        if not self.moe.has_bias and f"{matrix}_bias" not in layer._loaded_expert_biases:
            layer.register_parameter(f"{matrix}_bias", None)


class Awq(_DepthFirst):
    holds_biases = False

    def __init__(self, method: Any) -> None:
        config = method.quant_config
        super().__init__(method, config.weight_bits, config.group_size, config.zero_point)

    def _transposed(self, words: torch.Tensor) -> torch.Tensor:
        codes = _awq_codes(words).T
        return codes[:, 0::2] | codes[:, 1::2] << 4

    def _zeros(self, words: torch.Tensor) -> torch.Tensor:
        return _awq_codes(words).mT
