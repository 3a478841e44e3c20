"""`out = alpha * softmax(x) + beta * out` over any set of axes: the checks and the launches."""

import functools
from collections.abc import Sequence

import torch
from triton import cdiv, next_power_of_2

from ck_moe.launch import FLOATS, Device, describe, launch
from ck_moe.opaque import opaque
from ck_moe.rowwise.softmax_axes import Rows
from ck_moe.rowwise.softmax_kernel import merge_spans_kernel, softmax_kernel, summarize_spans_kernel
from ck_moe.rowwise.softmax_plan import VECTOR_BYTES, SoftmaxPlan, choose_access, choose_cut, plan_for


def softmax(
    x: torch.Tensor,
    dims: int | Sequence[int] = (-1,),
    alpha: float = 1.0,
    beta: float = 0.0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """One softmax over all of `dims` together. `out` may be x, and is read only if beta is not 0.

    A NaN stays in its own element: the rest of its row comes out as if it were -inf.
    """
    if x.dtype not in FLOATS:
        raise ValueError(f"x must be bfloat16, float16 or float32, not {x.dtype}")
    axes = _checked_dims(dims, x.ndim)
    for name, factor in (("alpha", alpha), ("beta", beta)):
        if not isinstance(factor, (int, float)):
            raise ValueError(f"{name} must be a Python number, not {type(factor).__name__}")
    if out is not None:
        _check_out(out, x)
    elif beta != 0:
        raise ValueError(f"beta={beta} scales what out holds, so it needs an out")
    else:
        out = torch.empty_like(x)
    _softmax(x.detach(), axes, float(alpha), float(beta), out)
    return out


def _checked_dims(dims: int | Sequence[int], ndim: int) -> list[int]:
    listed = dims if isinstance(dims, Sequence) else [dims]
    rank = max(ndim, 1)  # as in torch, a scalar answers to 0 and -1
    if not listed or not all(isinstance(dim, int) and -rank <= dim < rank for dim in listed):
        raise ValueError(f"dims must be one or more integers from {-rank} to {rank - 1}, not {dims}")
    axes = [axis for axis in range(rank) if any(dim % rank == axis for dim in listed)]
    if len(axes) < len(listed):
        raise ValueError(f"dims names an axis twice: {dims}")
    return axes if ndim else []


def _check_out(out: torch.Tensor, x: torch.Tensor) -> None:
    if out.shape != x.shape or out.dtype != x.dtype or out.device != x.device:
        wanted, found = (f"{each.dtype} {list(each.shape)} on {each.device}" for each in (x, out))
        raise ValueError(f"out must be like x, {wanted}, not {found}")
    if out.numel() and any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError(f"out is expanded, so its elements share memory: its strides are {list(out.stride())}")


def _end_address(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _may_clobber(out: torch.Tensor, x: torch.Tensor) -> bool:
    """Whether writing one element of out could change another of x."""
    if out.untyped_storage().data_ptr() != x.untyped_storage().data_ptr():
        return False
    in_place = out.data_ptr() == x.data_ptr() and out.stride() == x.stride()
    return not in_place and out.data_ptr() < _end_address(x) and x.data_ptr() < _end_address(out)


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: tuple[int, ...],
    x_strides: tuple[int, ...],
    out_strides: tuple[int, ...],
    dims: tuple[int, ...],
    itemsize: int,
    aligned: bool,
    device: Device,
) -> tuple[Rows, SoftmaxPlan]:
    rows = Rows.of(shape, x_strides, out_strides, dims)
    access = choose_access(rows, itemsize, aligned)
    return rows, plan_for(rows, access, choose_cut(rows, access, itemsize, device))


@opaque("out")
def _softmax(x: torch.Tensor, dims: list[int], alpha: float, beta: float, out: torch.Tensor) -> None:
    device = describe(x.device)
    if not x.numel():
        return
    if _may_clobber(out, x):
        x = x.clone()
    aligned = x.data_ptr() % VECTOR_BYTES == out.data_ptr() % VECTOR_BYTES == 0
    rows, plan = _plan(x.shape, x.stride(), out.stride(), tuple(dims), x.itemsize, aligned, device)
    launch_softmax(x, out, rows, plan, alpha, beta)


def _merged(summaries: torch.Tensor) -> torch.Tensor:
    rows, spans, _ = summaries.shape
    merged, most_spans = summaries.new_empty((rows, 1, 2)), next_power_of_2(spans)
    together = max(1, 256 // most_spans)
    launch(
        merge_spans_kernel, (cdiv(rows, together),), merged.device, summaries, rows, spans, merged, together, most_spans
    )
    return merged


def launch_softmax(
    x: torch.Tensor, out: torch.Tensor, rows: Rows, plan: SoftmaxPlan, alpha: float, beta: float
) -> None:
    (kept, reduced), (tiling, warps, registers, grid, span) = rows, plan
    source = x, kept.sizes, kept.x_strides, reduced.sizes, reduced.x_strides, kept.elements, reduced.elements, span
    summaries, spans = None, grid[1]
    if spans > 1:
        summaries = x.new_empty((kept.elements, spans, 2), dtype=torch.float32)
        launch(summarize_spans_kernel, grid, x.device, *source, summaries, tiling, num_warps=warps)
        if spans > tiling.merged_spans:
            summaries = _merged(summaries)
    target = out, kept.out_strides, reduced.out_strides, alpha, beta or None
    launch(softmax_kernel, grid, x.device, *source, summaries, tiling, *target, num_warps=warps, maxnreg=registers)
