"""The MoE layer: checks the inputs, lays out the scratch, and chains the kernels of the chosen plan."""

import functools
from typing import NamedTuple

import torch
import triton

from ck_moe.combine import combine
from ck_moe.epilogues import LayerRule
from ck_moe.grouped import run_grouped
from ck_moe.launch import dense
from ck_moe.layout import DEPTH_STEP, round_up
from ck_moe.one_kernel import run_one_kernel
from ck_moe.plans import OneKernelPlan, Plan, Problem, find_fault
from ck_moe.routing import MAX_TOP_K, Routing, RoutingCall
from ck_moe.schedule import choose_plan, warmup_token_counts
from ck_moe.scratch import Scratch
from ck_moe.sort import SortBuffers, check_ids, check_slots, sort_into
from ck_moe.weights import DTYPES, Experts


def fused_experts(
    x: torch.Tensor,
    experts: Experts,
    weights: torch.Tensor,
    ids: torch.Tensor,
    expert_map: torch.Tensor | None = None,
    *,
    weight_on_input: bool = False,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    plan: Plan | None = None,
) -> torch.Tensor:
    """The weighted sum [T, H] of the experts that `ids` names for each row of x. An id out of range names none."""
    _check_input(x, experts)
    check_ids(ids, expert_map)
    if len(ids) != len(x) or not 1 <= ids.shape[1] <= MAX_TOP_K:
        raise ValueError(f"ids must be [{len(x)}, top_k] with top_k from 1 to {MAX_TOP_K}, not {list(ids.shape)}")
    if weights.shape != ids.shape or weights.dtype not in DTYPES:
        raise ValueError(
            f"weights must be floats of shape {list(ids.shape)}, not {weights.dtype} {list(weights.shape)}"
        )
    _check_devices(x, ids=ids, weights=weights)
    routes = dense(weights), dense(ids)
    return _run(x, experts, routes, ids.shape[1], expert_map, weight_on_input, out, workspace, plan)


def fused_moe(
    x: torch.Tensor,
    experts: Experts,
    logits: torch.Tensor,
    routing: Routing,
    expert_map: torch.Tensor | None = None,
    *,
    padding: torch.Tensor | None = None,
    weight_on_input: bool = False,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    plan: Plan | None = None,
) -> torch.Tensor:
    """`route` and `fused_experts` in one call, which saves a launch at few tokens."""
    _check_input(x, experts)
    call = routing.bind(logits, padding)
    check_slots(len(x) * routing.top_k, expert_map, x.device)
    expected = len(x), len(experts.w13 if expert_map is None else expert_map)
    if logits.shape != expected:
        raise ValueError(f"logits must have shape {list(expected)}, not {list(logits.shape)}")
    _check_devices(x, logits=logits)
    return _run(x, experts, call, routing.top_k, expert_map, weight_on_input, out, workspace, plan)


@functools.lru_cache(maxsize=4096)
def workspace_bytes(problem: Problem, tokens: int) -> int:
    """Enough workspace for any call with up to `tokens` tokens."""
    sizes = [0]
    for count in warmup_token_counts(problem, tokens):
        scratch = Scratch(torch.device("meta"))
        _Buffers.take(scratch, problem, count, choose_plan(problem, count))
        sizes.append(scratch.used)
    return max(sizes)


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


def _check_input(x: torch.Tensor, experts: Experts) -> None:
    if x.ndim != 2 or x.shape[1] != experts.hidden:
        raise ValueError(f"x must have shape [tokens, {experts.hidden}], not {list(x.shape)}")
    if x.dtype != experts.dtype:
        raise ValueError(f"x is {x.dtype}, but the experts are {experts.dtype}")
    _check_devices(x, experts=experts.w13)


def _check_devices(x: torch.Tensor, **others: torch.Tensor) -> None:
    for name, tensor in others.items():
        if tensor.device != x.device:
            raise ValueError(f"x is on {x.device}, but {name} on {tensor.device}")


def _output(x: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is None:
        return x.new_empty(x.shape)
    if out.shape != x.shape or out.dtype != x.dtype or not out.is_contiguous():
        raise ValueError(f"out must be contiguous {x.dtype} {list(x.shape)}, not {out.dtype} {list(out.shape)}")
    _check_devices(x, out=out)
    return out


def _run(
    x: torch.Tensor,
    experts: Experts,
    routes: RoutingCall | tuple[torch.Tensor, torch.Tensor],
    top_k: int,
    expert_map: torch.Tensor | None,
    weight_on_input: bool,
    out: torch.Tensor | None,
    workspace: torch.Tensor | None,
    plan: Plan | None,
) -> torch.Tensor:
    problem = experts.problem(top_k, None if expert_map is None else len(expert_map))
    out, tokens = _output(x, out), len(x)
    if not tokens:
        return out
    if plan is None:
        plan = choose_plan(problem, tokens)
    elif fault := find_fault(plan, problem):
        raise ValueError(f"plan cannot run: {fault}")
    if isinstance(plan, OneKernelPlan) and tokens > plan.tokens:
        raise ValueError(f"plan takes at most {plan.tokens} tokens, not {tokens}")
    x, expert_map = dense(x), None if expert_map is None else dense(expert_map)
    layer = LayerRule(problem.experts, problem.global_experts, top_k, experts.activation, weight_on_input)
    buffers = _Buffers.take(Scratch(x.device, workspace), problem, tokens, plan)

    routed_inside = None
    if isinstance(routes, RoutingCall):
        weights, ids = buffers.weights, buffers.ids
        if isinstance(plan, OneKernelPlan) and tokens <= plan.routed_tokens:
            routed_inside = routes
        else:
            routes.run(weights, ids)
    else:
        weights, ids = routes

    if isinstance(plan, OneKernelPlan):
        run_one_kernel(x, experts, weights, ids, expert_map, routed_inside, buffers.parts, layer, plan)
    else:
        assert buffers.sort is not None
        assert buffers.activated is not None
        order = sort_into(buffers.sort, ids, weights, expert_map, problem.experts, plan.tile)
        up = x, experts.w13, experts.w13_bias, buffers.activated, order, experts.up_layout
        run_grouped(*up, layer, plan.up, plan.tile, is_up=True)
        down = buffers.activated, experts.w2, experts.w2_bias, buffers.parts, order, experts.down_layout
        run_grouped(*down, layer, plan.down, plan.tile, is_up=False)
    combine(buffers.parts, ids, expert_map, out, layer, isinstance(plan, OneKernelPlan) and plan.pipeline == "hopper")
    return out
