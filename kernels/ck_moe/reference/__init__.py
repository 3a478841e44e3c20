"""Plain torch twins of the ops, in float64. They take unshuffled weights and share no arithmetic with the kernels."""

from ck_moe.reference.error import PROMISED_ERROR, RelativeError, relative_error
from ck_moe.reference.layer import (
    activate,
    dequantize,
    fused_experts,
    local_ids,
    quantized_experts,
    round_activations,
    route,
    sort_slots,
)

__all__ = [
    "PROMISED_ERROR",
    "RelativeError",
    "activate",
    "dequantize",
    "fused_experts",
    "local_ids",
    "quantized_experts",
    "relative_error",
    "round_activations",
    "route",
    "sort_slots",
]
