"""The contiguous and masked grouped flatmm: the public calls and their checks."""

import torch

from ck_moe.flat.chain import FlatFacts, launch_flatmm, table_bytes
from ck_moe.flat.epilogue import check_inputs, result_dtype, split_scales
from ck_moe.flat.plans import FlatProblem, choose_flat_plan
from ck_moe.flat.weights import FlatWeights
from ck_moe.launch import FLOATS, check_apart, dense, dense_or_none, describe
from ck_moe.opaque import opaque
from ck_moe.replay import run_chain
from ck_moe.sort import MAX_SLOTS


def flatmm_contiguous(
    a: torch.Tensor,
    weights: FlatWeights,
    group_ids: torch.Tensor,
    *,
    a_scales: torch.Tensor | None = None,
    multiply: torch.Tensor | None = None,
    add: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    expected_rows: int | None = None,
) -> torch.Tensor:
    """Each row of a [M, K] times the matrix that `group_ids` [M] names. A row whose id names none is not written."""
    if a.ndim != 2:
        raise ValueError(f"a must have shape [rows, K], not {list(a.shape)}")
    check_inputs(a, weights, a_scales, multiply, add)
    check_grouping("group_ids", group_ids, a, expected_rows)
    return _run(a, weights, group_ids, a_scales, multiply, add, _output(a, weights, out, out_dtype), expected_rows)


def flatmm_masked(
    a: torch.Tensor,
    weights: FlatWeights,
    counts: torch.Tensor,
    *,
    a_scales: torch.Tensor | None = None,
    multiply: torch.Tensor | None = None,
    add: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    expected_rows: int | None = None,
) -> torch.Tensor:
    """The first counts[g] rows of a [G, rows, K] times matrix g. The other rows are not written."""
    if a.ndim != 3:
        raise ValueError(f"a must have shape [groups, rows, K], not {list(a.shape)}")
    check_inputs(a, weights, a_scales, multiply, add)
    if a.shape[0] != weights.groups:
        raise ValueError(f"a must have the weights' {weights.groups} groups, not shape {list(a.shape)}")
    check_grouping("counts", counts, a, expected_rows)
    return _run(a, weights, counts, a_scales, multiply, add, _output(a, weights, out, out_dtype), expected_rows)


def check_grouping(name: str, grouping: torch.Tensor, rows: torch.Tensor, expected_rows: int | None) -> None:
    """`grouping` has an entry for each index of the first axis of `rows`."""
    if not isinstance(grouping, torch.Tensor):
        raise ValueError(f"{name} must be a tensor, not a {type(grouping).__name__}")
    if grouping.shape != rows.shape[:1] or grouping.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{name} must be int32 or int64 of shape [{rows.shape[0]}], not {grouping.dtype} {list(grouping.shape)}"
        )
    if grouping.device != rows.device:
        raise ValueError(f"{name} is on {grouping.device}, but the other inputs are on {rows.device}")
    if rows.numel() // rows.shape[-1] > MAX_SLOTS:
        raise ValueError(f"{name} covers {list(rows.shape[:-1])} rows; ck_moe takes at most {MAX_SLOTS} in one call")
    if expected_rows is not None and (not isinstance(expected_rows, int) or expected_rows < 0):
        raise ValueError(f"expected_rows must be a whole number or None, not {expected_rows!r}")


def _output(
    a: torch.Tensor, weights: FlatWeights, out: torch.Tensor | None, out_dtype: torch.dtype | None
) -> torch.Tensor:
    shape = [*a.shape[:-1], weights.n]
    if out is None:
        return a.new_empty(shape, dtype=result_dtype(a.dtype, out_dtype))
    if list(out.shape) != shape or not out.is_contiguous():
        raise ValueError(
            f"out must be contiguous with shape {shape}, not {list(out.shape)} with strides {out.stride()}"
        )
    if out.dtype not in FLOATS or out_dtype not in (None, out.dtype):
        raise ValueError(f"out must be {out_dtype or 'bfloat16, float16 or float32'}, not {out.dtype}")
    if out.device != a.device:
        raise ValueError(f"out is on {out.device}, but a is on {a.device}")
    return out


def _run(
    a: torch.Tensor,
    weights: FlatWeights,
    grouping: torch.Tensor,
    a_scales: torch.Tensor | None,
    multiply: torch.Tensor | None,
    add: torch.Tensor | None,
    out: torch.Tensor,
    expected_rows: int | None,
) -> torch.Tensor:
    row_scales, block_scales = split_scales(a, a_scales)
    extras = [row_scales, weights.column_scales, weights.bias, multiply, add]
    _flatmm(out, a, block_scales, weights.values, weights.block_scales, grouping, extras, expected_rows)
    return out


@opaque("out")
def _flatmm(
    out: torch.Tensor,
    a: torch.Tensor,
    a_scales: torch.Tensor | None,
    values: torch.Tensor,
    scales: torch.Tensor | None,
    grouping: torch.Tensor,
    extras: list[torch.Tensor | None],
    expected_rows: int | None,
) -> None:
    if not out.numel():
        return
    a = dense(a)
    check_apart(out, a=a)
    sizes = len(values), a.shape[-2], out.shape[-1], a.shape[-1]
    problem = FlatProblem(a.ndim == 3, *sizes, a.dtype, out.dtype, expected_rows, describe(a.device))
    problem.device.check_fp8("a in", a.dtype)
    plan = choose_flat_plan(problem)
    workspace = a.new_empty(table_bytes(problem), dtype=torch.uint8) if plan.gemm.pipeline == "hopper" else None
    inputs = map(dense_or_none, (a, a_scales, values, scales))
    operands = *inputs, out, dense_or_none(grouping), workspace, *map(dense_or_none, extras)
    run_chain(launch_flatmm, FlatFacts(problem, plan), operands, a.device)
