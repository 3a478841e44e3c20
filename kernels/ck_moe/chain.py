"""The launches of one MoE call, and the scratch buffers that pass between them."""

import functools
from typing import NamedTuple

import torch
import triton

from ck_moe.combine import combine
from ck_moe.epilogues import LayerRule
from ck_moe.grouped import run_grouped
from ck_moe.layout import DEPTH_STEP, round_up
from ck_moe.one_kernel import run_one_kernel
from ck_moe.plans import OneKernelPlan, Plan, Problem
from ck_moe.routing import RoutingCall, RoutingRule
from ck_moe.scratch import Scratch
from ck_moe.sort import SortBuffers, sort_into
from ck_moe.weights import Experts


class CallFacts(NamedTuple):
    """All but the tensors that the launches depend on."""

    problem: Problem
    layer: LayerRule
    plan: Plan
    routing: RoutingRule | None  # None when the caller brings weights and ids
    experts_type: type[Experts]


class Routes(NamedTuple):
    """Either the first two, or logits with what else the routing has."""

    weights: torch.Tensor | None = None
    ids: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    padding: torch.Tensor | None = None


class _Buffers(NamedTuple):
    weights: torch.Tensor  # [T, top_k]
    ids: torch.Tensor
    parts: torch.Tensor  # [T, top_k, slices, H]
    activated: torch.Tensor | None = None  # [T * top_k, padded I], in sorted order
    sort: SortBuffers | None = None

    @classmethod
    def take(cls, scratch: Scratch, problem: Problem, tokens: int, plan: Plan) -> "_Buffers":
        top_k, dtype = problem.top_k, problem.dtype
        routes = scratch.take(torch.float32, tokens, top_k), scratch.take(torch.int32, tokens, top_k)
        if isinstance(plan, OneKernelPlan):
            slices = triton.cdiv(problem.intermediate, plan.slice)
            # A whole expert's output may be rounded, as vLLM does; pieces of its sum may not.
            parts = scratch.take(dtype if slices == 1 else torch.float32, tokens, top_k, slices, problem.hidden)
            return cls(*routes, parts)
        return cls(
            *routes,
            scratch.take(dtype, tokens, top_k, 1, problem.hidden),
            scratch.take(dtype, tokens * top_k, round_up(problem.intermediate, DEPTH_STEP)),
            SortBuffers.take(scratch, tokens * top_k, problem.experts, plan.tile),
        )


@functools.lru_cache(maxsize=4096)
def scratch_bytes(problem: Problem, tokens: int, plan: Plan) -> int:
    scratch = Scratch(torch.device("meta"))
    _Buffers.take(scratch, problem, tokens, plan)
    return scratch.used


def launch_layer(
    facts: CallFacts,
    x: torch.Tensor,
    out: torch.Tensor,
    workspace: torch.Tensor,
    expert_map: torch.Tensor | None,
    w13: torch.Tensor,
    w2: torch.Tensor,
    w13_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
    *route_tensors: torch.Tensor | None,
) -> None:
    problem, layer, plan, rule, experts_type = facts
    experts = experts_type(w13, w2, problem.hidden, problem.intermediate, layer.activation, w13_bias, w2_bias)
    buffers = _Buffers.take(Scratch(x.device, workspace), problem, len(x), plan)
    routes = Routes(*route_tensors)
    weights = buffers.weights if routes.weights is None else routes.weights
    ids = buffers.ids if routes.ids is None else routes.ids

    routing = None
    if rule is not None:
        assert routes.logits is not None
        routing = RoutingCall(routes.logits, routes.bias, routes.padding, rule)
        if not isinstance(plan, OneKernelPlan) or len(x) > plan.routed_tokens:
            routing.run(weights, ids)
            routing = None

    if isinstance(plan, OneKernelPlan):
        run_one_kernel(x, experts, weights, ids, expert_map, routing, buffers.parts, layer, plan)
    else:
        assert buffers.sort is not None
        assert buffers.activated is not None
        order = sort_into(buffers.sort, ids, weights, expert_map, problem.experts, plan.tile)
        up = x, w13, w13_bias, buffers.activated, order, experts.up_layout
        run_grouped(*up, layer, plan.up, plan.tile, is_up=True)
        down = buffers.activated, w2, w2_bias, buffers.parts, order, experts.down_layout
        run_grouped(*down, layer, plan.down, plan.tile, is_up=False)
    combine(buffers.parts, ids, expert_map, out, layer, isinstance(plan, OneKernelPlan) and plan.pipeline == "hopper")
