"""Which kernel and tiles a contiguous or masked flatmm gets. The thresholds come from timings on an H100."""

import functools
from typing import NamedTuple

import torch
import triton

from ck_moe.launch import Device
from ck_moe.layout import PANEL
from ck_moe.plans import GemmPlan
from ck_moe.tile_table import ALIGNMENT

_THIN_TILES = {
    6: 16,
    20: 32,
    44: 64,
}  # by the most expected rows: a group that needs a second tile reads its weights twice
_THIN_BYTES = 400e6  # of weights; past this the persistent kernel is as fast, and minds uneven groups less
_BANDED_BYTES = 32e6  # of one group's 8-bit weights


class FlatProblem(NamedTuple):
    masked: bool
    groups: int
    rows: int  # of each group if masked, and otherwise of all
    n: int
    k: int
    dtype: torch.dtype
    out_dtype: torch.dtype
    expected_rows: int | None  # live, in a group
    device: Device

    @property
    def owners(self) -> int:
        """The stretches of rows that `walk.py` deals out to blocks."""
        return self.groups if self.masked else triton.cdiv(self.rows, ALIGNMENT)

    @property
    def panel(self) -> int:
        return PANEL * 2 // self.dtype.itemsize


class FlatPlan(NamedTuple):
    tile: int  # rows
    gemm: GemmPlan
    splits: int = 1  # blocks that share one of `FlatProblem.owners`


@functools.lru_cache(maxsize=4096)
def choose_flat_plan(problem: FlatProblem) -> FlatPlan:
    room = problem.rows if problem.masked else max(ALIGNMENT, problem.rows // problem.groups)
    expected = room if problem.expected_rows is None else max(1, min(room, problem.expected_rows))
    row_bytes = problem.k * problem.dtype.itemsize
    if not problem.device.is_hopper or row_bytes % 16:  # TMA and cp.async move whole vectors
        return _portable(problem, expected)
    tile = next((tile for most, tile in _THIN_TILES.items() if expected <= most), None)
    if tile and problem.groups * problem.n * row_bytes <= _THIN_BYTES:
        return _thin(problem, tile)
    return _persistent(problem, expected)


def _portable(problem: FlatProblem, expected: int) -> FlatPlan:
    tile = min(64, max(16, triton.next_power_of_2(2 * expected)))
    splits = triton.cdiv(expected if problem.masked else min(expected, ALIGNMENT), tile)
    return FlatPlan(tile, GemmPlan(64, problem.panel, stages=3), splits)


def _thin(problem: FlatProblem, tile: int) -> FlatPlan:
    blocks = problem.owners * triton.cdiv(problem.n, 128) / problem.device.processors
    rows, stages = 64 if blocks <= 0.5 else 128, 3 if blocks > 2 and tile <= 32 else 4
    return FlatPlan(tile, GemmPlan(rows, problem.panel, stages, prefetch=3 * rows * problem.panel, pipeline="thin"))


def _persistent(problem: FlatProblem, expected: int) -> FlatPlan:
    """Groups of one or two tiles wait on memory, and finer work evens out the last wave."""
    tiles = problem.groups * triton.cdiv(expected, ALIGNMENT) if problem.masked else problem.owners
    blocks, short = triton.cdiv(problem.n, 256), expected <= 2 * ALIGNMENT
    wide = not short and tiles * blocks >= 0.7 * problem.device.processors and problem.out_dtype.itemsize == 2
    banded = not short and (problem.n * problem.k > _BANDED_BYTES if problem.dtype.itemsize == 1 else blocks >= 12)
    rows, stages = (256, 4) if wide else (128, 6)
    prefetch = 512 * problem.panel if short else 0
    return FlatPlan(ALIGNMENT, GemmPlan(rows, problem.panel, stages, 4, 1, 8 if banded else 1, prefetch, "hopper"))
