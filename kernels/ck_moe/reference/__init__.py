"""Plain torch twins of the ops, in float64. They take unshuffled weights and share no arithmetic with the kernels."""

from ck_moe.reference.error import PROMISED_ERROR, RelativeError, relative_error
from ck_moe.reference.flat import flatmm, flatmm_contiguous, flatmm_masked, masked_ids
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
from ck_moe.reference.lists import grouped_gemm, grouped_gemm_persistent
from ck_moe.reference.rowwise import smooth_quant, softmax

__all__ = [
    "PROMISED_ERROR",
    "RelativeError",
    "activate",
    "dequantize",
    "flatmm",
    "flatmm_contiguous",
    "flatmm_masked",
    "fused_experts",
    "grouped_gemm",
    "grouped_gemm_persistent",
    "local_ids",
    "masked_ids",
    "quantized_experts",
    "relative_error",
    "round_activations",
    "route",
    "smooth_quant",
    "softmax",
    "sort_slots",
]
