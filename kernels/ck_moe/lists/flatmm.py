"""The list form of flatmm: groups that each have their own M, N and K, on pre-shuffled weights."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl

from ck_moe.flat.epilogue import Extras, check_inputs, finish_flat, result_dtype, split_scales
from ck_moe.flat.weights import FlatWeights
from ck_moe.launch import dense_or_none, describe, launch
from ck_moe.layout import swap_digits
from ck_moe.lists import plans
from ck_moe.lists.outputs import allocate_outputs, output_starts
from ck_moe.lists.problems import Gemm, Listing, Matrix, count_pieces, from_corner, load_gemm, moved
from ck_moe.lists.repack import repacked
from ck_moe.lists.tiles import as_operand, load_operand, load_tile, store_result
from ck_moe.lists.upload import offset_from, upload
from ck_moe.lists.walk import SCANNED, find_work, first_leap, locate_tile, next_leap
from ck_moe.opaque import opaque
from ck_moe.primitives import dot, start_next_kernel, wait_for_inputs

Optionals = Sequence[torch.Tensor | None]
_FIRST_OPTIONAL = tl.constexpr(plans.FIELDS)


def flatmm_list(
    a: Sequence[torch.Tensor],
    weights: Sequence[FlatWeights],
    *,
    a_scales: Optionals | None = None,
    multiply: Optionals | None = None,
    add: Optionals | None = None,
    out_dtype: torch.dtype | None = None,
) -> list[torch.Tensor]:
    """`((a * a_scales) @ (w * scales).T + bias) * multiply + add` for each a [M, K] and its one-group weights.

    An entry of `a_scales`, `multiply` or `add` may be None. The results are contiguous views of one buffer.
    """
    for name, entries in (("weights", weights), ("a_scales", a_scales), ("multiply", multiply), ("add", add)):
        if (entries is not None or name == "weights") and (not isinstance(entries, Sequence) or len(entries) != len(a)):
            raise ValueError(f"{name} must be a list with an entry for each of the {len(a)} in a")
    if len(a) == 0:
        return []
    optionals: list[torch.Tensor | None] = []
    for i, (rows, w) in enumerate(zip(a, weights, strict=True)):
        scales, factor, term = (None if entries is None else entries[i] for entries in (a_scales, multiply, add))
        _check_group(rows, a[0], i)
        check_inputs(rows, w, scales, factor, term, f"[{i}]")
        if w.groups != 1:
            raise ValueError(f"weights[{i}] must hold one group, not {w.groups}")
        row_scales, panel_scales = split_scales(rows, scales)
        optionals += [w.block_scales, panel_scales, row_scales, w.column_scales, w.bias, factor, term]
    shapes = [(rows.shape[0], w.n) for rows, w in zip(a, weights, strict=True)]
    buffer, outs = allocate_outputs(shapes, result_dtype(a[0].dtype, out_dtype), a[0].device)
    _flatmm_list(list(a), [w.values for w in weights], [w.n for w in weights], optionals, buffer)
    return outs


def _check_group(rows: torch.Tensor, first: torch.Tensor, i: int) -> None:
    if not isinstance(rows, torch.Tensor) or rows.dim() != 2:
        raise ValueError(f"a[{i}] must be a tensor of shape [M, K]")
    if rows.dtype != first.dtype or rows.device != first.device:
        raise ValueError(f"a[{i}] is {rows.dtype} on {rows.device}, but a[0] is {first.dtype} on {first.device}")


@opaque("out")
def _flatmm_list(
    a: list[torch.Tensor],
    weights: list[torch.Tensor],
    widths: list[int],
    optionals: list[torch.Tensor | None],
    out: torch.Tensor,
) -> None:
    """`optionals` has each group's in turn, in the kernel's order. Groups that have the same ones share a launch."""
    shapes = [(len(rows), n) for rows, n in zip(a, widths, strict=True)]
    starts, each = output_starts(shapes), len(optionals) // len(a)
    own = [[dense_or_none(tensor) for tensor in optionals[i * each : (i + 1) * each]] for i in range(len(a))]
    a, kinds = repacked(a), defaultdict(list)
    for i in sorted(range(len(a)), key=lambda i: -a[i].shape[1]):
        if len(a[i]):
            kinds[tuple(None if tensor is None else tensor.dtype for tensor in own[i])].append(i)
    device = describe(out.device)
    plan = plans.fitted(
        plans.choose_portable_tiles(shapes, device, 1), device, plans.Operands(a[0].itemsize, False, True)
    )
    plan = replace(plan, fields=plan.fields + each)
    for groups in kinds.values():
        bases, rows = own[groups[0]], []
        for i in groups:
            (m, k), n = a[i].shape, widths[i]
            operands = offset_from(a[0], a[i]), *a[i].stride(), offset_from(weights[0], weights[i]), 1, plan.depth
            extras = (offset_from(base, tensor) for base, tensor in zip(bases, own[i], strict=True))
            rows.append((m, n, k, *operands, starts[i], n, 1, *extras))
        grid = plan.grid(device, plan.tiles(rows))
        arguments = upload(rows, out.device), len(rows), as_operand(a[0]), as_operand(weights[0]), out, *bases, plan
        launch(flatmm_list_kernel, grid, out.device, *arguments, num_warps=plan.warps, maxnreg=plan.registers)


@triton.jit
def _multiply(gemm: Gemm, scales: tl.tuple, row: tl.tensor, column: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    rows, columns = row + tl.arange(0, PLAN.rows)[:, None], column + tl.arange(0, PLAN.columns)
    padded, panels = (gemm.n + 31) // 32 * 32, tl.cdiv(gemm.k, PLAN.depth)
    total = tl.zeros((PLAN.rows, PLAN.columns), tl.float32)
    for panel in tl.range(panels, num_stages=PLAN.stages):
        a = load_operand(gemm.a, (row, panel * PLAN.depth), (PLAN.rows, PLAN.depth), False, True)
        # Panels are padded with zeros, so any width that masks nothing will do.
        stored = Matrix(gemm.b.start + panel * padded * PLAN.depth, padded, panels * PLAN.depth, PLAN.depth, 1)
        w = load_tile(stored, swap_digits(columns)[:, None], tl.arange(0, PLAN.depth)[None, :], True).T
        if scales[0] is None:
            total = dot(a, w, total)
        else:
            factor = tl.load(scales[0] + (panel * padded + column) // 8)  # a tile lies under one block scale
            if scales[1] is not None:
                factor *= tl.load(scales[1] + rows.to(tl.int64) * panels + panel, rows < gemm.m, 0.0)
            total += dot(a, w, None).to(tl.float32) * factor
    return total


@triton.jit(do_not_specialize=Listing._fields)
def flatmm_list_kernel(
    problems: tl.tensor,
    length: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    block_scales: tl.tensor,
    panel_scales: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    multiply: tl.tensor,
    add: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """In the list, b is the weights' first panel. The offsets of the optional inputs follow the usual fields."""
    listing, lane = Listing(problems, length, a, b, out, 1, 0), tl.arange(0, SCANNED)
    wait_for_inputs()
    start_next_kernel()
    group, piece = find_work(listing, length * 0, tl.program_id(0), lane, count_pieces, PLAN)
    leap = first_leap()
    while group < length:
        gemm, offsets = load_gemm(listing, group, PLAN), problems + group * PLAN.fields + _FIRST_OPTIONAL
        _, row, column = locate_tile(piece, gemm.m, gemm.n, PLAN)
        scales = (
            None if block_scales is None else moved(block_scales, offsets),
            None if panel_scales is None else moved(panel_scales, offsets + 1),
        )
        total = _multiply(gemm, scales, row, column, PLAN)
        extras = Extras(
            None if row_scales is None else moved(row_scales, offsets + 2),
            None if column_scales is None else moved(column_scales, offsets + 3),
            None if bias is None else moved(bias, offsets + 4),
            None if multiply is None else moved(multiply, offsets + 5),
            None if add is None else moved(add, offsets + 6),
        )
        rows, columns = row + tl.arange(0, PLAN.rows)[:, None], column + tl.arange(0, PLAN.columns)[None, :]
        rows, only_group = tl.where(rows < gemm.m, rows, -1), group * 0
        total = finish_flat(total, extras, only_group, rows, columns, columns < gemm.n, gemm.n)
        store_result(from_corner(gemm.out, row, column), total)
        group, piece = find_work(listing, group, piece + leap, lane, count_pieces, PLAN)
        leap = next_leap(leap)
