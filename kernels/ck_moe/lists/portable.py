"""`grouped_gemm` in plain Triton, for any GPU, layout and alignment; and the ordered sum that ends a split of K."""

import triton
import triton.language as tl

from ck_moe.lists.problems import (
    Gemm,
    Listing,
    count_pieces,
    depth_range,
    elements,
    from_corner,
    is_whole_vectors,
    load_gemm,
    part_of_output,
)
from ck_moe.lists.tiles import load_operand, store_result
from ck_moe.lists.walk import SCANNED, find_work, first_leap, locate_tile, next_leap
from ck_moe.primitives import dot, start_next_kernel, wait_for_inputs

_UNALIGNED_DEPTH = tl.constexpr(32)  # each element then has an address of its own, which takes registers


@triton.jit
def _multiply(
    gemm: Gemm, row: tl.tensor, column: tl.tensor, depths: tl.tuple, PLAN: tl.constexpr, VECTORS: tl.constexpr
) -> tl.tensor:
    DEPTH: tl.constexpr = PLAN.depth if VECTORS else _UNALIGNED_DEPTH
    total = tl.zeros((PLAN.rows, PLAN.columns), tl.float32)
    for k in tl.range(depths[0], depths[1], DEPTH, num_stages=PLAN.stages if VECTORS else 1):
        a = load_operand(gemm.a, (row, k), (PLAN.rows, DEPTH), PLAN.a_transposed, VECTORS)
        b = load_operand(gemm.b, (k, column), (DEPTH, PLAN.columns), PLAN.b_transposed, VECTORS)
        if a.dtype == tl.float8e4nv:  # the tensor core's own fp8 sums are coarser than fp32
            total += dot(a, b, None)
        else:
            total = dot(a, b, total)
    return total


@triton.jit(do_not_specialize=Listing._fields)
def portable_kernel(
    problems: tl.tensor,
    length: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_stride: tl.int64,
    PLAN: tl.constexpr,
) -> None:
    listing, lane = Listing(problems, length, a, b, out, parts, part_stride), tl.arange(0, SCANNED)
    wait_for_inputs()
    start_next_kernel()
    group, piece = find_work(listing, length * 0, tl.program_id(0), lane, count_pieces, PLAN)
    leap = first_leap()
    while group < length:
        gemm = load_gemm(listing, group, PLAN)
        part, row, column = locate_tile(piece, gemm.m, gemm.n, PLAN)
        depths = depth_range(gemm.k, part, parts, PLAN)
        if PLAN.repacked:
            total = _multiply(gemm, row, column, depths, PLAN, True)
        elif is_whole_vectors(gemm.a) & is_whole_vectors(gemm.b):
            total = _multiply(gemm, row, column, depths, PLAN, True)
        else:
            total = _multiply(gemm, row, column, depths, PLAN, False)
        store_result(from_corner(part_of_output(listing, gemm.out, part), row, column), total)
        group, piece = find_work(listing, group, piece + leap, lane, count_pieces, PLAN)
        leap = next_leap(leap)


@triton.jit(do_not_specialize=Listing._fields)
def sum_parts_kernel(
    problems: tl.tensor,
    length: tl.tensor,
    a: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_stride: tl.int64,
    PLAN: tl.constexpr,
) -> None:
    """`a` holds the parts, each laid out like `out`."""
    sources, targets = (
        Listing(problems, length, a, a, a, parts, part_stride),
        Listing(problems, length, a, a, out, 1, 0),
    )
    lane, down, across = tl.arange(0, SCANNED), tl.arange(0, PLAN.rows)[:, None], tl.arange(0, PLAN.columns)[None, :]
    wait_for_inputs()
    start_next_kernel()
    group, piece = find_work(targets, length * 0, tl.program_id(0), lane, count_pieces, PLAN)
    while group < length:
        gemm = load_gemm(targets, group, PLAN)
        _, row, column = locate_tile(piece, gemm.m, gemm.n, PLAN)
        pointers, inside = elements(from_corner(load_gemm(sources, group, PLAN).out, row, column), down, across, False)
        total = tl.zeros((PLAN.rows, PLAN.columns), tl.float32)
        for first in range(0, parts, PLAN.depth):
            for part in tl.static_range(PLAN.depth):
                total += tl.load(pointers, inside & (first + part < parts), 0.0)
                pointers += part_stride
        store_result(from_corner(gemm.out, row, column), total)
        group, piece = find_work(targets, group, piece + tl.num_programs(0), lane, count_pieces, PLAN)
