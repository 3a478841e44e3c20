"""Mixture-of-experts kernels in Triton: routing, sorting and fused expert GEMMs on pre-shuffled weights."""

from ck_moe.activation import Activation
from ck_moe.batched import batched_experts, batched_warmup_rows, batched_workspace_bytes, takes_fp8_inputs
from ck_moe.flat.ops import flatmm_contiguous, flatmm_masked
from ck_moe.flat.weights import FlatWeights, shuffle_weights
from ck_moe.lists.flatmm import flatmm_list
from ck_moe.lists.gemm import grouped_gemm, grouped_gemm_persistent
from ck_moe.moe import fused_experts, fused_moe, workspace_bytes
from ck_moe.plans import Problem
from ck_moe.prepare import prepare_experts
from ck_moe.quantized import TWELVE_BIT, Quantized, Scheme, pack_weights, unpack_weights
from ck_moe.routing import MAX_EXPERTS, MAX_TOP_K, Routing, route
from ck_moe.rowwise.smooth_quant import smooth_quant
from ck_moe.rowwise.softmax import softmax
from ck_moe.schedule import choose_plan, plan_source, warmup_token_counts
from ck_moe.sort import SortedSlots
from ck_moe.sort_op import sort_slots
from ck_moe.weights import Experts

__all__ = [
    "MAX_EXPERTS",
    "MAX_TOP_K",
    "TWELVE_BIT",
    "Activation",
    "Experts",
    "FlatWeights",
    "Problem",
    "Quantized",
    "Routing",
    "Scheme",
    "SortedSlots",
    "batched_experts",
    "batched_warmup_rows",
    "batched_workspace_bytes",
    "choose_plan",
    "flatmm_contiguous",
    "flatmm_list",
    "flatmm_masked",
    "fused_experts",
    "fused_moe",
    "grouped_gemm",
    "grouped_gemm_persistent",
    "pack_weights",
    "plan_source",
    "prepare_experts",
    "route",
    "shuffle_weights",
    "smooth_quant",
    "softmax",
    "sort_slots",
    "takes_fp8_inputs",
    "unpack_weights",
    "warmup_token_counts",
    "workspace_bytes",
]
