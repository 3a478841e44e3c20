"""The choice of kernel, tiles and split of K for a list of GEMMs: pure functions of its sizes and the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ck_moe.constants import CompileTime
from ck_moe.launch import Device

FIELDS = 12  # in a row of a problem list
Sizes = tuple[int, ...]  # starts with M, N and K


@dataclass(frozen=True)
class ListPlan(CompileTime):
    rows: int
    columns: int
    depth: int  # of one step, in 16-bit elements until `fitted`
    stages: int
    warps: int
    blocks: int  # that fit on a multiprocessor
    band: int = 8
    takes: str = "all"  # or "tma", for the Hopper kernel, which takes what TMA can read; or "rest", what it leaves
    a_transposed: bool = False
    b_transposed: bool = False
    repacked: bool = False  # whether all operands come from `repacked`
    fields: int = FIELDS

    @property
    def registers(self) -> int:
        """Of a thread of a portable kernel, which would otherwise take more for its unaligned path."""
        return min(255, 65536 // (self.blocks * self.warps * 32) // 8 * 8)

    def tiles(self, sizes: Sequence[Sizes]) -> int:
        return sum(-(-m // self.rows) * -(-n // self.columns) for m, n, *_ in sizes)

    def grid(self, device: Device, work: int | None) -> tuple[int]:
        """`work` is None if only the GPU knows it."""
        resident = device.processors * self.blocks
        return (resident if work is None else min(resident, work),)


class Operands(NamedTuple):
    itemsize: int
    a_transposed: bool
    b_transposed: bool


SMALL = ListPlan(64, 64, 64, stages=3, warps=4, blocks=4)
LARGE = ListPlan(128, 128, 64, stages=3, warps=8, blocks=2)
HOPPER = ListPlan(128, 256, 64, stages=4, warps=4, blocks=1, takes="tma")
REPACK = ListPlan(64, 64, 0, stages=1, warps=4, blocks=4, band=1)
# Their depth is the number of parts that they load at once.
_SUM_OF_MANY = ListPlan(2, 128, 16, stages=1, warps=4, blocks=4, band=1)
_SUM_OF_FEW = ListPlan(16, 128, 4, stages=1, warps=4, blocks=4, band=1)

_LEAST_SPLIT_DEPTH = 2048
_SPLIT_DEPTH_PER_TILE = 3072  # for each small tile on a multiprocessor: more tiles make more partial sums to add
_MOST_PARTS = 64


def is_filled(plan: ListPlan, sizes: Sequence[Sizes], device: Device, parts: int) -> bool:
    """Whether there is work for most multiprocessors, and the tiles are mostly full."""
    tiles, elements = plan.tiles(sizes), sum(m * n for m, n, *_ in sizes)
    return 4 * tiles * parts >= 3 * device.processors and 3 * elements >= 2 * tiles * plan.rows * plan.columns


def choose_tiles(sizes: Sequence[Sizes], device: Device, operands: Operands, parts: int) -> ListPlan:
    suits_wgmma = operands.itemsize == 2 or (operands.b_transposed and not operands.a_transposed)  # fp8 runs along K
    if suits_wgmma and device.is_hopper and is_filled(HOPPER, sizes, device, parts):
        return HOPPER
    return choose_portable_tiles(sizes, device, parts)


def choose_portable_tiles(sizes: Sequence[Sizes], device: Device, parts: int) -> ListPlan:
    return LARGE if is_filled(LARGE, sizes, device, parts) else SMALL


def choose_parts(sizes: Sequence[Sizes], device: Device) -> int:
    """Split a long K just enough for the largest tiles that can then fill the GPU."""
    deepest = max(k for _, _, k, *_ in sizes)
    if deepest < max(_LEAST_SPLIT_DEPTH, _SPLIT_DEPTH_PER_TILE * SMALL.tiles(sizes) // device.processors):
        return 1
    for plan in [HOPPER] * device.is_hopper + [LARGE, SMALL]:
        # A part must be long beside its tile, or storing and adding its sums costs more than the split saves.
        most = min(deepest // (8 * plan.columns), _MOST_PARTS)
        parts = max(1, min(device.processors * plan.blocks // plan.tiles(sizes), most))
        if is_filled(plan, sizes, device, parts):
            break
    return parts


def choose_sum(parts: int) -> ListPlan:
    return _SUM_OF_FEW if parts <= 2 * _SUM_OF_FEW.depth else _SUM_OF_MANY


def fitted(plan: ListPlan, device: Device, operands: Operands) -> ListPlan:
    plan = replace(plan, a_transposed=operands.a_transposed, b_transposed=operands.b_transposed)
    if operands.itemsize == 1:
        # A step covers the same bytes. Its product is added into fp32 after it, which takes more registers.
        plan = replace(plan, depth=2 * plan.depth)
        if plan.blocks > 1:
            plan = replace(plan, blocks=plan.blocks - 1, stages=plan.stages + 1)
    room = device.shared_memory // ((plan.rows + plan.columns) * plan.depth * operands.itemsize)
    return replace(plan, stages=min(plan.stages, room))
