"""The kernel of `flatmm_list`. It walks a problem list as `list_portable.py` does.

In its list, a is `repacked`, and b is the first panel of the weights. After the usual fields come the offsets of
the optional inputs: the weights' block scales, a's panel scales, and then those of `Extras`.
"""

import triton
import triton.language as tl

from ck_moe.flat_epilogue import Extras, finish_flat
from ck_moe.layout import swap_digits
from ck_moe.list_plans import FIELDS
from ck_moe.list_problems import Gemm, Listing, Matrix, count_pieces, from_corner, load_gemm, moved
from ck_moe.list_tiles import load_operand, load_tile, store_result
from ck_moe.list_walk import SCANNED, find_work, first_leap, locate_tile, next_leap
from ck_moe.primitives import dot, start_next_kernel, wait_for_inputs

_FIRST_OPTIONAL = tl.constexpr(FIELDS)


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
