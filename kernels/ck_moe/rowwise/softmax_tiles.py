"""The addresses of a softmax block's tiles, [rows, columns], and their loads and stores.

A `view` is one tensor's share of a block: a pointer to each row, then the sizes and strides of the reduced axes.
"""

import triton
import triton.language as tl

from ck_moe.primitives import narrow, widen


@triton.jit
def _multiple(number: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """Rounds down, and so proves alignment. By itself Triton notices multiples of 16 only."""
    return number // OF * OF


@triton.jit
def _offsets(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple, RUN: tl.constexpr, ALIGN: tl.constexpr) -> tl.tensor:
    """If RUN > 1, the first axis is contiguous and a multiple of it. Other strides are multiples of ALIGN."""
    offset = tl.zeros(index.shape, tl.int64)
    for axis in tl.static_range(len(sizes)):
        along = index
        if axis < len(sizes) - 1:
            size = _multiple(sizes[axis], RUN if axis == 0 else 1)
            along, index = index % size, index // size
        offset += along.to(tl.int64) * (1 if axis == 0 and RUN > 1 else _multiple(strides[axis], ALIGN))
    return offset


@triton.jit
def _block_index(AXIS: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    return tl.program_id(AXIS).to(tl.int64 if T.wide_indices else tl.int32)


@triton.jit
def own_rows(rows: tl.tensor, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The block's rows as a column, and which of them exist."""
    row = _block_index(0, T) * T.rows + tl.arange(0, T.rows)[:, None]
    return row, row < _multiple(rows, T.kept_vector)


@triton.jit
def own_span(length: tl.tensor, span: tl.tensor, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The block's first column and the one after its last. With no `span`, it has whole rows."""
    first, stop = 0, length
    if span is not None:
        first = _block_index(1, T) * span
        stop = tl.minimum(first + span, length)
    return first, stop


@triton.jit
def row_starts(
    base: tl.tensor, row: tl.tensor, sizes: tl.tuple, strides: tl.tuple, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to column 0, and the elements before it: in a ragged row, column 0 is the first that is aligned."""
    offset = _offsets(row, sizes, strides, T.kept_vector, 1 if T.ragged else T.reduced_vector * T.kept_vector)
    start = _multiple(offset + T.reduced_vector - 1, T.reduced_vector) if T.ragged else offset
    return base + start, (start - offset).to(tl.int32)


@triton.jit
def column_limits(live: tl.tensor, stop: tl.tensor, head: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """For each row, where the block's whole vectors end."""
    return _multiple(tl.where(live, stop - head if T.ragged else stop, 0), T.reduced_vector)


@triton.jit
def ragged_ends(length: tl.tensor, head: tl.tensor, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The columns before and after a row's whole vectors, and their limit. A block has one such row, and all of it."""
    column = tl.arange(0, 2 * T.reduced_vector)[None, :] - head
    column = tl.where(column < 0, column, column + _multiple(length - head, T.reduced_vector))
    return column, length - head


@triton.jit
def _pointers(view: tl.tuple, column: tl.tensor, T: tl.constexpr) -> tl.tensor:
    starts, sizes, strides = view
    return starts + _offsets(column, sizes, strides, T.reduced_vector, T.reduced_vector * T.kept_vector)


@triton.jit
def load_tile(
    view: tl.tuple, column: tl.tensor, limit: tl.tensor, T: tl.constexpr, AGAIN: tl.constexpr = False
) -> tl.tensor:
    """AGAIN says that the tile will be read once more."""
    EVICT: tl.constexpr = ("evict_last" if AGAIN else "evict_first") if T.cache_hints else ""
    return widen(tl.load(_pointers(view, column, T), column < limit, -float("inf"), eviction_policy=EVICT))


@triton.jit
def store_tile(
    view: tl.tuple, column: tl.tensor, limit: tl.tensor, values: tl.tensor, beta: tl.tensor, T: tl.constexpr
) -> None:
    pointers = _pointers(view, column, T)
    if beta is not None:
        values += beta * widen(tl.load(pointers, column < limit))
    EVICT: tl.constexpr = "evict_first" if T.cache_hints else ""
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), column < limit, eviction_policy=EVICT)
