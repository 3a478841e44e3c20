"""The problem list of `grouped_gemm`, as the kernels read it.

A row holds M, N and K, and then for each of a, b and out an offset, a row stride and a column stride, in elements.
`flatmm_list` adds fields of its own after those.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ck_moe.lists.walk import count_tiles

VECTOR_BYTES = tl.constexpr(16)


class Listing(NamedTuple):
    """With K in several parts, `out` holds their sums, `part_stride` elements apart."""

    problems: Any
    length: Any
    a: Any
    b: Any
    out: Any
    parts: Any
    part_stride: Any


class Matrix(NamedTuple):
    start: Any
    rows: Any
    columns: Any
    row_stride: Any
    column_stride: Any


class Gemm(NamedTuple):
    """An operand that the plan takes to be column-major is described by its transpose."""

    m: Any
    n: Any
    k: Any
    a: Any
    b: Any
    out: Any


@triton.constexpr_function
def _itemsize(pointer: Any) -> int:
    return pointer.element_ty.primitive_bitwidth // 8


@triton.jit
def moved(base: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """`base` plus the number at `offset`, as integers: AMD's compiler assumes that a pointer keeps to its tensor."""
    return (base.to(tl.int64) + tl.load(offset) * _itemsize(base.dtype)).to(base.dtype)


@triton.jit
def _load_matrix(
    base: tl.tensor, fields: tl.tensor, rows: tl.tensor, columns: tl.tensor, TRANSPOSED: tl.constexpr
) -> Matrix:
    start = moved(base, fields)
    if TRANSPOSED:
        matrix = Matrix(start, columns, rows, tl.load(fields + 2), tl.load(fields + 1))
    else:
        matrix = Matrix(start, rows, columns, tl.load(fields + 1), tl.load(fields + 2))
    return matrix


@triton.jit
def _load_size(field: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.load(field).to(tl.int32), 0)


@triton.jit
def load_gemm(listing: Listing, group: tl.tensor, PLAN: tl.constexpr) -> Gemm:
    fields = listing.problems + group * PLAN.fields
    m, n, k = _load_size(fields), _load_size(fields + 1), _load_size(fields + 2)
    a = _load_matrix(listing.a, fields + 3, m, k, PLAN.a_transposed)
    b = _load_matrix(listing.b, fields + 6, k, n, PLAN.b_transposed)
    return Gemm(m, n, k, a, b, _load_matrix(listing.out, fields + 9, m, n, False))


@triton.jit
def _has_aligned_rows(matrix: Matrix) -> tl.tensor:
    offsets = matrix.start.to(tl.int64) | matrix.row_stride * _itemsize(matrix.start.dtype)
    return (matrix.column_stride == 1) & (offsets & VECTOR_BYTES - 1 == 0)


@triton.jit
def is_whole_vectors(matrix: Matrix) -> tl.tensor:
    return _has_aligned_rows(matrix) & (matrix.columns * _itemsize(matrix.start.dtype) & VECTOR_BYTES - 1 == 0)


@triton.jit
def _suits_tma(matrix: Matrix) -> tl.tensor:
    return _has_aligned_rows(matrix) & (matrix.row_stride >= matrix.columns)


@triton.jit
def count_pieces(listing: Listing, group: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The work that a launch with this plan finds in a group."""
    gemm = load_gemm(listing, group, PLAN)
    down, across = count_tiles(gemm.m, gemm.n, PLAN)
    pieces = down * across * listing.parts
    if PLAN.takes != "all":
        by_tma = _suits_tma(gemm.a) & _suits_tma(gemm.b) & (gemm.k > 0) & (gemm.out.column_stride == 1)
        pieces = tl.where(by_tma == (PLAN.takes == "tma"), pieces, 0)
    return pieces


@triton.jit
def depth_range(k: tl.tensor, part: tl.tensor, parts: tl.tensor, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Parts are made of whole steps, so the last ones may be empty."""
    share = ((k + PLAN.depth - 1) // PLAN.depth + parts - 1) // parts * PLAN.depth
    return part * share, tl.minimum(part * share + share, k)


@triton.jit
def from_corner(matrix: Matrix, row: tl.tensor, column: tl.tensor) -> Matrix:
    start = matrix.start + (row * matrix.row_stride + column * matrix.column_stride)
    return Matrix(start, matrix.rows - row, matrix.columns - column, matrix.row_stride, matrix.column_stride)


@triton.jit
def part_of_output(listing: Listing, out: Matrix, part: tl.tensor) -> Matrix:
    start = out.start + part.to(tl.int64) * listing.part_stride
    return Matrix(start, out.rows, out.columns, out.row_stride, out.column_stride)


@triton.jit
def elements(matrix: Matrix, row: tl.tensor, column: tl.tensor, VECTORS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Pointers and their mask. VECTORS promises `is_whole_vectors`, or rows that `repacked` has padded."""
    if VECTORS:
        WIDTH: tl.constexpr = VECTOR_BYTES // _itemsize(matrix.start.dtype)
        pointers = tl.multiple_of(matrix.start + row * matrix.row_stride + column, (1, VECTOR_BYTES))
        columns = tl.multiple_of(matrix.columns + WIDTH - 1 & -WIDTH, WIDTH)  # a hint holds only on a value made here
    else:
        pointers = matrix.start + (row * matrix.row_stride + column * matrix.column_stride)
        columns = matrix.columns
    return pointers, (row < matrix.rows) & (column < columns)


@triton.jit
def store_tile(out: Matrix, row: tl.tensor, column: tl.tensor, values: tl.tensor) -> None:
    if is_whole_vectors(out):
        pointers, inside = elements(out, row, column, True)
        tl.store(pointers, values, inside)
    else:
        pointers, inside = elements(out, row, column, False)
        tl.store(pointers, values, inside)
