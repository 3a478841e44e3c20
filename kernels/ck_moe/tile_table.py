"""The table of row tiles that a persistent grouped GEMM walks, written on the GPU from counts or from group ids."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ck_moe.launch import INTERPRETED, launch
from ck_moe.primitives import start_next_kernel, wait_for_inputs
from ck_moe.scratch import Scratch

ALIGNMENT = 128  # no tile of the contiguous form crosses a multiple of this many rows
_STEP_TILES = 1 if INTERPRETED else 8
_MOST_BLOCKS = 64  # each reads all the ids before its own, so a fixed number keeps the time linear


class TileTable(NamedTuple):
    tiles: torch.Tensor  # int32 [most tiles, 3]: group, first row, count
    live_tiles: torch.Tensor  # int32 [1]
    claimed: torch.Tensor  # int32 [2], zero: work counters for two GEMMs

    @classmethod
    def take(cls, scratch: Scratch, most_tiles: int) -> "TileTable":
        return cls(scratch.take(torch.int32, most_tiles, 3), scratch.take(torch.int32, 1), scratch.take(torch.int32, 2))


def group_bins(groups: int) -> int:
    return max(32, triton.next_power_of_2(groups))


def tile_counts(table: TileTable, counts: torch.Tensor, rows: int, tile: int) -> None:
    """The masked form: each group has room for `rows`."""
    launch(_counts_kernel, (1,), counts.device, counts, *table, len(counts), rows, tile, group_bins(len(counts)))


def tile_ids(table: TileTable, ids: torch.Tensor, groups: int) -> None:
    """The contiguous form: a tile for each run of equal ids. At worst that is one for each row."""
    steps = triton.cdiv(len(ids), _STEP_TILES * ALIGNMENT)
    share = triton.cdiv(steps, _MOST_BLOCKS)
    arguments = ids, *table, groups, len(ids), share, _STEP_TILES, ALIGNMENT
    launch(_ids_kernel, (triton.cdiv(steps, share),), ids.device, *arguments, num_warps=16)


@triton.jit
def _close(table: tl.tuple, count: tl.tensor) -> None:
    tl.store(table[1], count)
    tl.store(table[2] + tl.arange(0, 2), 0)


@triton.jit
def write_tiles(totals: tl.tensor, spacing: tl.tensor, table: tl.tuple, tile: tl.tensor) -> None:
    """Groups of `totals` rows start `spacing` apart, or lie end to end if that is None."""
    group = tl.arange(0, totals.shape[0])
    needed = (totals + tile - 1) // tile
    first_row = tl.cumsum(totals, 0) - totals if spacing is None else group * spacing
    first_tile = tl.cumsum(needed, 0) - needed
    for i in range(tl.max(needed)):
        entry = table[0] + (first_tile + i).to(tl.int64) * 3
        tl.store(entry, group, i < needed)
        tl.store(entry + 1, first_row + i * tile, i < needed)
        tl.store(entry + 2, tl.minimum(totals - i * tile, tile), i < needed)
    _close(table, tl.sum(needed))


@triton.jit
def load_counts(counts: tl.tensor, group: tl.tensor, groups: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """A count out of range must not reach another group's rows. Volatile, so that an early look leaves no trace."""
    return tl.minimum(tl.maximum(tl.load(counts + group, group < groups, 0, volatile=True), 0), rows).to(tl.int32)


@triton.jit
def load_ids(ids: tl.tensor, row: tl.tensor, wanted: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """-1 for any id out of range."""
    group = tl.load(ids + row, wanted, -1)
    return tl.where((group >= 0) & (group < groups), group, -1).to(tl.int32)


@triton.jit(do_not_specialize=["groups", "rows", "tile"])
def _counts_kernel(
    counts: tl.tensor,
    tiles: tl.tensor,
    live_tiles: tl.tensor,
    claimed: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    BINS: tl.constexpr,
) -> None:
    start_next_kernel()
    wait_for_inputs()
    write_tiles(load_counts(counts, tl.arange(0, BINS), groups, rows), rows, (tiles, live_tiles, claimed), tile)


@triton.jit
def _run_edges(
    ids: tl.tensor, row: tl.tensor, end: tl.tensor, groups: tl.tensor, SIDE: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's group, and whether the row is the last of a run in the direction SIDE."""
    group, other = load_ids(ids, row, row < end, groups), row + SIDE
    beside = (row < end) & (other < end) & (row % ALIGNMENT != (0 if SIDE < 0 else ALIGNMENT - 1))
    return group, (group >= 0) & (group != load_ids(ids, other, beside, groups))


@triton.jit
def _runs_before(
    ids: tl.tensor, end: tl.tensor, groups: tl.tensor, STEP: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    """The GEMM waits for this, so each thread compares four neighbours from one load."""
    runs = tl.zeros((STEP // 4,), tl.int32)
    for first in range(0, end, STEP):
        row = first + 4 * tl.arange(0, STEP // 4)
        before = tl.load(ids + row - 1, (row < end) & (row % ALIGNMENT != 0), -1)
        four = tl.load(ids + row[:, None] + tl.arange(0, 4)[None, :], row[:, None] < end, -1)
        even, odd = tl.split(four.reshape(STEP // 4, 2, 2))
        pairs = tl.split(even), tl.split(odd)
        for i in tl.static_range(4):
            group = pairs[i % 2][i // 2]
            runs += ((group >= 0) & (group < groups) & (group != before)).to(tl.int32)
            before = group
    return tl.sum(runs)


@triton.jit
def _later(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["groups", "rows", "share"])
def _ids_kernel(
    ids: tl.tensor,
    tiles: tl.tensor,
    live_tiles: tl.tensor,
    claimed: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    share: tl.tensor,
    TILES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    STEP: tl.constexpr = TILES * ALIGNMENT
    start_next_kernel()
    wait_for_inputs()
    own = tl.program_id(0) * share * STEP
    count = _runs_before(ids, own, groups, 16 * STEP, ALIGNMENT)
    for first in range(own, tl.minimum(own + share * STEP, rows), STEP):
        row = first + tl.arange(0, STEP)
        group, starts = _run_edges(ids, row, rows, groups, -1, ALIGNMENT)
        ends = _run_edges(ids, row, rows, groups, 1, ALIGNMENT)[1]
        start = tl.associative_scan(tl.where(starts, row, 0), 0, _later)
        entry = tiles + (count + tl.cumsum(starts.to(tl.int32), 0) - 1).to(tl.int64) * 3
        tl.store(entry, group, ends)
        tl.store(entry + 1, start, ends)
        tl.store(entry + 2, row + 1 - start, ends)
        count += tl.sum(starts.to(tl.int32))
    if tl.program_id(0) == tl.num_programs(0) - 1:
        _close((tiles, live_tiles, claimed), count)
