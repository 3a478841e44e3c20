"""Mixture-of-experts kernels in Triton: routing, sorting and fused expert GEMMs on pre-shuffled weights."""

from ck_moe.activation import Activation
from ck_moe.moe import fused_experts, fused_moe, workspace_bytes
from ck_moe.plans import Problem
from ck_moe.prepare import prepare_experts
from ck_moe.quantized import TWELVE_BIT, Quantized, Scheme, pack_weights, unpack_weights
from ck_moe.routing import MAX_EXPERTS, MAX_TOP_K, Routing, route
from ck_moe.schedule import choose_plan, plan_source, warmup_token_counts
from ck_moe.sort import SortedSlots, sort_slots
from ck_moe.weights import Experts

__all__ = [
    "MAX_EXPERTS",
    "MAX_TOP_K",
    "TWELVE_BIT",
    "Activation",
    "Experts",
    "Problem",
    "Quantized",
    "Routing",
    "Scheme",
    "SortedSlots",
    "choose_plan",
    "fused_experts",
    "fused_moe",
    "pack_weights",
    "plan_source",
    "prepare_experts",
    "route",
    "sort_slots",
    "unpack_weights",
    "warmup_token_counts",
    "workspace_bytes",
]
