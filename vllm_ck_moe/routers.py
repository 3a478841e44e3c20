"""vLLM's routers as ck_moe routings, where the two compute the same thing."""

import functools
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

from ck_moe import Routing


def routing_of(router: FusedMoERouter, num_experts: int) -> Routing | None:
    """None where vLLM must route. Read afresh for each call, as models change their routers after building them."""
    routing = _translate(router, num_experts)
    if routing is not None:
        try:
            routing.check(num_experts)
        except ValueError:
            return None
    return routing


def _translate(router: FusedMoERouter, num_experts: int) -> Routing | None:
    # Exact types only: a subclass may route in any way.
    kind = type(router)
    if kind not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return None
    if router.scoring_func == "sqrtsoftplus" and kind is not FusedTopKBiasRouter:
        return None
    basics = router.top_k, router.scoring_func, router.renormalize
    if kind is FusedTopKRouter:
        return Routing(*basics)
    if router.num_fused_shared_experts:
        return None
    bias, scale = router.e_score_correction_bias, router.routed_scaling_factor
    if kind is FusedTopKBiasRouter:
        reads_token_ids = router._hash_indices_table is not None or router.bias_vl is not None
        return None if reads_token_ids else Routing(*basics, bias, scale=scale)
    if num_experts <= router.num_expert_group:  # vLLM then drops the groups, and without a bias the scale too
        return None
    return Routing(*basics, bias, router.num_expert_group, router.topk_group, scale)


def ids_are_needed(router: FusedMoERouter) -> bool:
    """Whether something between the router and the experts remaps or records the chosen ids."""
    return router.eplb_state is not None or router.capture_fn is not None or router._routing_replay_out is not None


def take_over_top_k(router: FusedMoERouter, num_experts: int) -> None:
    """Swap only the top-k step, so that load balancing and id capture keep working around it."""
    if routing_of(router, num_experts) is not None:
        router._compute_routing = functools.partial(_compute_routing, router)


def _compute_routing(
    router: FusedMoERouter, hidden_states: torch.Tensor, router_logits: torch.Tensor, *args: Any, **kwargs: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, num_experts = router_logits.shape
    routing = routing_of(router, num_experts)
    if routing is None:
        return type(router)._compute_routing(router, hidden_states, router_logits, *args, **kwargs)
    return routing(router_logits, get_moe_padding_mask(tokens))
