"""The experts on rows that are already grouped, as a low-latency all-to-all leaves them: the calls and their checks."""

import functools

import torch
import triton

from ck_moe.batched_chain import (
    EXPECTED_ROWS,
    BatchedFacts,
    batched_scratch_bytes,
    choose_batched_plan,
    launch_batched,
)
from ck_moe.batched_inputs import SCALED_COLUMNS
from ck_moe.epilogues import LayerRule
from ck_moe.flat.ops import check_grouping
from ck_moe.launch import check_apart, dense
from ck_moe.limits import find_fault
from ck_moe.moe import check_devices, checked_output, checked_workspace
from ck_moe.plans import GroupedPlan, Problem
from ck_moe.replay import run_chain
from ck_moe.weights import Experts


def batched_experts(
    x: torch.Tensor,
    experts: Experts,
    counts: torch.Tensor,
    *,
    x_scales: torch.Tensor | None = None,
    expected_rows: int | None = None,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    plan: GroupedPlan | None = None,
) -> torch.Tensor:
    """Expert e's output for the first counts[e] rows of x [E, rows, H]. The other rows are not written."""
    problem = experts.problem(1)
    if x.ndim != 3 or (len(x), x.shape[2]) != (problem.experts, experts.hidden):
        raise ValueError(f"x must have shape [{problem.experts}, rows, {experts.hidden}], not {list(x.shape)}")
    check_devices(x, experts=experts.w13)
    check_grouping("counts", counts, x, expected_rows)
    strides, rows = _scale_strides(x, x_scales, problem), x.shape[1]
    out = checked_output(x, out, experts.dtype)
    if not rows:
        return out
    expected = _rounded(rows if expected_rows is None else min(rows, expected_rows))
    if plan is None:
        plan = choose_batched_plan(problem, expected)
    elif not isinstance(plan, GroupedPlan):
        raise ValueError(f"plan must be a GroupedPlan, not a {type(plan).__name__}")
    elif fault := find_fault(plan, problem):
        raise ValueError(f"plan cannot run: {fault}")
    size = batched_scratch_bytes(problem, rows, plan)
    x, workspace = dense(x), checked_workspace(x, workspace, size, "batched_workspace_bytes")
    check_apart(out, x=x, workspace=workspace[: triton.cdiv(size, workspace.itemsize)])
    layer = LayerRule(problem.experts, problem.experts, 1, experts.activation, False)
    operands = x, x_scales, dense(counts), out, workspace, *experts.up, *experts.down
    run_chain(launch_batched, BatchedFacts(problem, layer, plan, expected, strides, type(experts)), operands, x.device)
    return out


def takes_fp8_inputs(problem: Problem) -> bool:
    scheme = problem.scheme
    return scheme is not None and scheme.format == "fp8" and problem.device.arch in ("sm90", "interpreter")


@functools.lru_cache(maxsize=4096)
def batched_workspace_bytes(problem: Problem, rows: int) -> int:
    """Enough workspace for any call with room for up to `rows` rows an expert."""
    plans = (choose_batched_plan(problem, expected) for expected in batched_warmup_rows(problem, rows))
    return max(batched_scratch_bytes(problem, rows, plan) for plan in plans)


def batched_warmup_rows(problem: Problem, rows: int) -> list[int]:
    """Values of `expected_rows` that between them run every kernel that such calls can need."""
    hints = (expected for expected in EXPECTED_ROWS if expected <= _rounded(rows))
    return sorted({choose_batched_plan(problem, expected): expected for expected in hints}.values())


def _rounded(expected_rows: int) -> int:
    return next((rows for rows in EXPECTED_ROWS if expected_rows <= rows), EXPECTED_ROWS[-1])


def _scale_strides(x: torch.Tensor, x_scales: torch.Tensor | None, problem: Problem) -> tuple[int, ...]:
    """0 along an axis that shares a scale."""
    if x_scales is None:
        if x.dtype != problem.dtype:
            raise ValueError(f"x must be {problem.dtype}, or float8_e4m3fn with x_scales, not {x.dtype}")
        return 0, 0, 0
    if x.dtype != torch.float8_e4m3fn:
        raise ValueError(f"x must be float8_e4m3fn when x_scales are given, not {x.dtype}")
    if not takes_fp8_inputs(problem):
        raise ValueError("x can be fp8 only on a Hopper GPU, and for experts in an fp8 scheme")
    full = [*x.shape[:2], triton.cdiv(x.shape[2], SCALED_COLUMNS)]
    fits = x_scales.ndim == 3 and all(size in (1, most) for size, most in zip(x_scales.shape, full, strict=True))
    if x_scales.dtype != torch.float32 or not fits:
        found = f"{x_scales.dtype} {list(x_scales.shape)}"
        raise ValueError(f"x_scales must be float32 of shape {full}, or 1 along any axis, not {found}")
    check_devices(x, x_scales=x_scales)
    return tuple(0 if size == 1 else stride for size, stride in zip(x_scales.shape, x_scales.stride(), strict=True))
