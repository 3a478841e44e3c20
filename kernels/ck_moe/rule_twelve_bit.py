"""The rule of thumb for 12-bit weights: candidate plans, best first. The thresholds come from timings on an H100."""

from collections.abc import Iterator

import triton

from ck_moe import rule_quantized
from ck_moe.expected_load import Load
from ck_moe.packed import PackedLayout
from ck_moe.plans import GemmPlan, GroupedPlan, OneKernelPlan, Plan, Problem

_ONE_KERNEL_WEIGHTS = 100e6
_ROUTED_WEIGHTS = 150e6  # the same, where it also saves the routing's launch
_STEP_WEIGHTS = 8192  # for each warpgroup


def candidates(problem: Problem, load: Load) -> Iterator[Plan]:
    most = _ROUTED_WEIGHTS if load.routed_tokens else _ONE_KERNEL_WEIGHTS
    few = load.tokens == 1 or (load.tokens <= 16 and load.weights <= most)
    yield _one_kernel(problem, load) if few else _grouped(problem, load)
    yield from rule_quantized.portable(problem, load, few)


def _one_kernel(problem: Problem, load: Load) -> OneKernelPlan:
    """A block that has a multiprocessor to itself takes longer steps."""
    processors = problem.device.processors
    width = min(load.slice_width(processors), 128 if problem.hidden >= 4096 else 64)
    lonely, crowded = load.slices(width) <= processors, load.slices(width) > 2 * processors
    step = _STEP_WEIGHTS * (1 + lonely)
    return OneKernelPlan(
        tokens=8 if load.tokens <= 8 else 16,
        slice=width,
        up_depth=max(64, step // (2 * width)),
        up_stages=3,
        down_rows=min(256, step // width),
        down_stages=3 - crowded,
        routed_tokens=load.routed_tokens,
        prefetch=8192 if load.group > 2 else 0,
        pipeline="hopper",
        feeders=problem.hidden >= 2048,
    )


def _grouped(problem: Problem, load: Load) -> GroupedPlan:
    """Wide blocks read the tokens half as often, and narrow ones even out the last wave."""
    tile = 16 if load.tokens <= 16 else 32 if load.group < 12 else 64 if load.group < 30 else 128
    resident, widths = 2 if tile <= 32 else 1, 2 if tile == 16 else 3

    def gemm(layout: PackedLayout, wide_from_waves: int, prefetch: int) -> GemmPlan:
        blocks = triton.cdiv(layout.stored_rows, 256)
        if tile > 32 and load.waves(blocks, problem.device.processors) >= wide_from_waves:
            rows, stages = 256, 6 if tile == 64 else 5
        else:
            rows, stages = 128, 5 if tile == 64 else 3
        band = 8 if blocks >= 12 and not load.memory_bound else 1
        depth = 2 * _STEP_WEIGHTS // rows
        return GemmPlan(rows, depth, stages, 4, resident, band, prefetch // resident, "hopper", widths)

    up_layout, down_layout = problem.packed_layouts
    up = gemm(up_layout, 4 if load.memory_bound else 1, 65536 if load.one_tile_each else 0)
    return GroupedPlan(tile, up, gemm(down_layout, 4, 0), keep=load.keep)
