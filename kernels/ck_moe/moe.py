"""The MoE layer's public calls: they check their inputs, choose a plan and find its workspace."""

import functools

import torch

from ck_moe.chain import CallFacts, Routes, launch_layer, scratch_bytes
from ck_moe.epilogues import LayerRule
from ck_moe.launch import FLOATS, dense, dense_or_none
from ck_moe.limits import find_fault
from ck_moe.plans import GroupedPlan, Plan, Problem
from ck_moe.replay import run_chain
from ck_moe.routing import MAX_TOP_K, Routing, RoutingRule
from ck_moe.schedule import choose_plan, warmup_token_counts
from ck_moe.sort import check_ids, check_slots
from ck_moe.weights import Experts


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
    if weights.shape != ids.shape or weights.dtype not in FLOATS:
        raise ValueError(
            f"weights must be floats of shape {list(ids.shape)}, not {weights.dtype} {list(weights.shape)}"
        )
    check_devices(x, ids=ids, weights=weights)
    routes = Routes(dense(weights), dense(ids))
    return _run(x, experts, routes, None, ids.shape[1], expert_map, weight_on_input, out, workspace, plan)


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
    check_devices(x, logits=logits)
    routes = Routes(logits=call.logits, bias=call.bias, padding=call.padding)
    return _run(x, experts, routes, call.rule, routing.top_k, expert_map, weight_on_input, out, workspace, plan)


@functools.lru_cache(maxsize=4096)
def workspace_bytes(problem: Problem, tokens: int) -> int:
    """Enough workspace for any call with up to `tokens` tokens."""
    counts = warmup_token_counts(problem, tokens)
    return max(scratch_bytes(problem, count, choose_plan(problem, count)) for count in counts)


def _check_input(x: torch.Tensor, experts: Experts) -> None:
    if x.ndim != 2 or x.shape[1] != experts.hidden:
        raise ValueError(f"x must have shape [tokens, {experts.hidden}], not {list(x.shape)}")
    if x.dtype != experts.dtype:
        raise ValueError(f"x is {x.dtype}, but the experts are {experts.dtype}")
    check_devices(x, experts=experts.w13)


def check_devices(x: torch.Tensor, **others: torch.Tensor) -> None:
    for name, tensor in others.items():
        if tensor.device != x.device:
            raise ValueError(f"x is on {x.device}, but {name} on {tensor.device}")


def checked_output(x: torch.Tensor, out: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    if out is None:
        return x.new_empty(x.shape, dtype=dtype)
    if out.shape != x.shape or out.dtype != dtype or not out.is_contiguous():
        raise ValueError(f"out must be contiguous {dtype} {list(x.shape)}, not {out.dtype} {list(out.shape)}")
    check_devices(x, out=out)
    return out


def checked_workspace(x: torch.Tensor, workspace: torch.Tensor | None, size: int, sizer: str) -> torch.Tensor:
    if workspace is None:
        return x.new_empty(size, dtype=torch.uint8)
    if workspace.ndim != 1 or not workspace.is_contiguous() or workspace.data_ptr() % 16:
        raise ValueError("workspace must be a contiguous 1-D tensor on a 16-byte boundary")
    if workspace.nbytes < size:
        raise ValueError(f"workspace of {workspace.nbytes} bytes is too small; size it with {sizer}")
    check_devices(x, workspace=workspace)
    return workspace


def _run(
    x: torch.Tensor,
    experts: Experts,
    routes: Routes,
    routing: RoutingRule | None,
    top_k: int,
    expert_map: torch.Tensor | None,
    weight_on_input: bool,
    out: torch.Tensor | None,
    workspace: torch.Tensor | None,
    plan: Plan | None,
) -> torch.Tensor:
    problem = experts.problem(top_k, None if expert_map is None else len(expert_map))
    out, tokens = checked_output(x, out, x.dtype), len(x)
    if not tokens:
        return out
    if plan is None:
        plan = choose_plan(problem, tokens)
    elif fault := find_fault(plan, problem):
        raise ValueError(f"plan cannot run: {fault}")
    if not isinstance(plan, GroupedPlan) and tokens > plan.tokens:
        raise ValueError(f"plan takes at most {plan.tokens} tokens, not {tokens}")
    layer = LayerRule(problem.experts, problem.global_experts, top_k, experts.activation, bool(weight_on_input))
    workspace = checked_workspace(x, workspace, scratch_bytes(problem, tokens, plan), "workspace_bytes")
    operands = dense(x), out, workspace, dense_or_none(expert_map), *experts.up, *experts.down, *routes
    run_chain(launch_layer, CallFacts(problem, layer, plan, routing, type(experts)), operands, x.device)
    return out
