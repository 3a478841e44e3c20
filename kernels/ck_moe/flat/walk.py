"""How a block of a contiguous or masked flatmm finds its rows with no table, so that a call is one launch.

A block has an owner, which is a group if there are counts and ALIGNMENT rows if there are ids, and one block of the
weights' rows. `splits` blocks take turns at an owner's tiles.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ck_moe.epilogues import store_results
from ck_moe.flat.epilogue import finish_flat
from ck_moe.layout import expert_matrix, prefetch_rows
from ck_moe.primitives import below, wait_for_inputs
from ck_moe.tile_table import load_counts, load_ids
from ck_moe.tile_walk import weight_blocks


class Operands(NamedTuple):
    a: Any
    a_scales: Any  # for each row and panel, or None
    weights: Any
    scales: Any  # None in 16 bits
    out: Any
    extras: Any
    weight_tiles: Any  # a descriptor, in Gluon


class Grouping(NamedTuple):
    counts: Any  # None in the contiguous form
    ids: Any  # None in the masked form
    groups: Any
    rows: Any
    splits: Any


class RowTile(NamedTuple):
    group: Any
    start: Any
    end: Any  # of the group's rows, which may be past the tile's
    first_output: Any
    ids: Any


@triton.jit
def live_rows(tile: RowTile, line: tl.tensor) -> tl.tensor:
    """The row for each line of a tile, or -1."""
    row = tile.start + line
    live = row < tile.end
    if tile.ids is not None:
        live = tl.load(tile.ids + row, live, -1) == tile.group
    return tl.where(live, row, -1)


@triton.jit
def walk_tiles(
    MULTIPLY: tl.constexpr,
    operands: Operands,
    grouping: Grouping,
    line: tl.tensor,
    W: tl.constexpr,
    PLAN: tl.constexpr,
    GEMM: tl.constexpr,
) -> None:
    """A whole kernel, which calls MULTIPLY on each of the block's tiles. `line` counts to ALIGNMENT."""
    BLOCKS: tl.constexpr = weight_blocks(W.stored_rows, PLAN.rows)
    ALIGNMENT: tl.constexpr = line.shape[0]
    groups, rows, stride = grouping.groups, grouping.rows, grouping.splits * GEMM.tile
    owner, skipped = tl.program_id(0) // BLOCKS // grouping.splits, tl.program_id(0) // BLOCKS * GEMM.tile % stride
    first_output = tl.program_id(0) % BLOCKS * PLAN.rows
    if PLAN.prefetch > 0:  # The kernel before may still change what is read here, so it is only a guess.
        if grouping.ids is None:
            guess = tl.where(load_counts(grouping.counts, owner, groups, rows) > 0, owner, -1)
        else:
            guess = tl.load(grouping.ids + owner * ALIGNMENT, volatile=True)
        wanted = (guess >= 0) & (guess < groups) & (skipped == 0)
        prefetch_rows(expert_matrix(operands.weights, guess, W), first_output, wanted, W, PLAN.rows, PLAN.prefetch)
    wait_for_inputs()
    if grouping.ids is None:
        end = owner * rows + load_counts(grouping.counts, owner, groups, rows)
        for start in range(owner * rows + skipped, end, stride):
            MULTIPLY(operands, RowTile(owner, start, end, first_output, None), W, PLAN, GEMM)
    else:
        first = owner * ALIGNMENT
        keys = load_ids(grouping.ids, first + line, first + line < rows, groups) * ALIGNMENT + line
        last = tl.max(keys, 0)  # one reduction finds a group and its last row
        while last >= 0:
            end = first + last % ALIGNMENT + 1
            for start in range(first + skipped, end, stride):
                MULTIPLY(operands, RowTile(last // ALIGNMENT, start, end, first_output, grouping.ids), W, PLAN, GEMM)
            last = tl.max(tl.where(keys < last - last % ALIGNMENT, keys, -1), 0)


@triton.jit
def store_tile(
    operands: Operands,
    product: tl.tensor,
    group: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    PLAN: tl.constexpr,
    GEMM: tl.constexpr,
) -> None:
    """`row`, from `live_rows`, and `column` come ready to broadcast."""
    inside = below(column, GEMM.output_width, PLAN.rows)
    result = finish_flat(product, operands.extras, group, row, column, inside, GEMM.output_width)
    store_results(operands.out + row.to(tl.int64) * GEMM.output_width + column, result, (row >= 0) & inside, False)
