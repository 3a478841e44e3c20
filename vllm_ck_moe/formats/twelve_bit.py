"""bf16 weights held in 12 bits. `intake.py` packs them as they arrive, so their 16-bit parameters never exist."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

import ck_moe
from vllm_ck_moe.formats.base import MATRICES, Format

# `--load-format dummy` draws random codes. This shift puts them under 2**-9, with the spread of vLLM's dummy weights.
_DUMMY_SHIFT = 102


class TwelveBit(Format):
    scheme = ck_moe.TWELVE_BIT
    scales: str = "weight_shift"

    def create_weights(self, layer: RoutedExperts, create_stock: Callable[[], None]) -> None:
        with torch.device("meta"):
            create_stock()
        for matrix in MATRICES:
            plain = getattr(layer, f"{matrix}_{self.values}")
            *rows, depth = plain.shape
            # A layerwise reload processes a layer once `weight_loader_numel` elements of each parameter have come.
            loading = vars(plain) | {"weight_loader_numel": plain.weight_loader_numel // 2 * 3}
            _register(layer, f"{matrix}_{self.values}", (*rows, depth // 2 * 3), torch.uint8, loading)
            derived = {"weight_loader_numel": 0, "dummy_weight_value": _DUMMY_SHIFT}
            _register(layer, f"{matrix}_{self.scales}", (*rows, 1), torch.uint8, derived)
            if (bias := getattr(layer, f"{matrix}_bias", None)) is not None:
                _register(layer, f"{matrix}_bias", bias.shape, bias.dtype, vars(bias))


def _register(
    layer: RoutedExperts, name: str, shape: tuple[int, ...], dtype: torch.dtype, attributes: dict[str, Any]
) -> None:
    param = torch.nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)
    vars(param).update(attributes)
    layer.register_parameter(name, param)
