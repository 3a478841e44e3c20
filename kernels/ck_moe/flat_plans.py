"""Which kernel and tiles a contiguous or masked flatmm gets. The thresholds come from timings on an H100."""

import functools
from typing import NamedTuple

import torch
import triton

from ck_moe.launch import Device
from ck_moe.plans import GemmPlan
from ck_moe.tile_table import ALIGNMENT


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
        """The stretches of rows that the portable kernel deals out to its blocks."""
        return self.groups if self.masked else triton.cdiv(self.rows, ALIGNMENT)


class FlatPlan(NamedTuple):
    tile: int  # rows
    gemm: GemmPlan
    splits: int = 1  # portable blocks that share one of `FlatProblem.owners`


@functools.lru_cache(maxsize=4096)
def choose_flat_plan(problem: FlatProblem) -> FlatPlan:
    room = problem.rows if problem.masked else max(ALIGNMENT, problem.rows // problem.groups)
    group = min(room, problem.expected_rows or room)
    panel = 128 // problem.dtype.itemsize
    if (
        problem.device.is_hopper
        and group > 32
        and problem.out_dtype.itemsize == 2
        and problem.k * problem.dtype.itemsize % 16 == 0
    ):
        tiles = problem.groups * triton.cdiv(group, 128) if problem.masked else problem.owners
        wide = tiles * triton.cdiv(problem.n, 256) >= 4 * problem.device.processors
        return FlatPlan(
            128,
            GemmPlan(256 if wide else 128, panel, 4 if wide else 6, 4, 1, 8, 65536 if group <= 128 else 0, "hopper"),
        )
    splits = triton.cdiv(group if problem.masked else min(group, ALIGNMENT), 64)
    return FlatPlan(64, GemmPlan(64, panel, 3, widths=3), splits)
