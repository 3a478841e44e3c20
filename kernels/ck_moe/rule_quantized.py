"""The rule of thumb for quantized weights: candidate plans, best first. The thresholds come from timings on an H100."""

from collections.abc import Iterator
from dataclasses import replace

import triton

from ck_moe.expected_load import Load
from ck_moe.packed import PackedLayout
from ck_moe.plans import GemmPlan, GroupedPlan, OneKernelPlan, Plan, Problem

_ONE_KERNEL_WEIGHTS = 400e6
_PARTIAL_SUMS_WEIGHTS = 60e6  # the same past 8 tokens, unless one slice spans the intermediate size
_QUANTIZED_GROUP = 2  # tokens for each expert; below this 16-bit activations are as fast
_STEP_BITS = 2**17  # of weights in one step


def candidates(problem: Problem, load: Load) -> Iterator[Plan]:
    most = _ONE_KERNEL_WEIGHTS if load.tokens <= 8 or problem.intermediate <= 128 else _PARTIAL_SUMS_WEIGHTS
    few = load.tokens == 1 or (load.tokens <= 16 and load.weights <= most)
    if few:
        yield _one_kernel(problem, load)
    if load.tokens > 16 and load.group >= _QUANTIZED_GROUP:
        yield _quantizing(problem, load)
    yield _decoding(problem, load)
    if not few:
        yield _quantizing(problem, load)
    yield from portable(problem, load, few)


def portable(problem: Problem, load: Load, few: bool) -> Iterator[Plan]:
    """Plans for any GPU. `few` says that the batch suits the one-kernel form."""
    up, down = (min(64, layout.group) for layout in problem.packed_layouts)
    if few:
        yield OneKernelPlan(16, down, up, 2, 64, 2, 4, routed_tokens=4 if load.routed_tokens else 0)
    tile = min(64, max(16, triton.next_power_of_2(round(2.5 * load.group))))
    yield GroupedPlan(tile, GemmPlan(64, up, stages=2), GemmPlan(64, down, stages=2))


def _one_kernel(problem: Problem, load: Load) -> OneKernelPlan:
    """Short rings: more in flight only delays the first step. Feeders take time to start, and registers."""
    processors, bits = problem.device.processors, problem.weight_bits
    width = load.slice_width(processors)
    lonely, crowded = load.slices(width) <= processors, load.slices(width) > 2 * processors
    long_and_thin = lonely and width == 32 and problem.hidden >= 4096
    return OneKernelPlan(
        tokens=8 if load.tokens <= 8 else 16,
        slice=width,
        up_depth=512 if long_and_thin else min(512, _STEP_BITS // (bits * width * (1 + problem.gated))),
        up_stages=3 + (width == 128) if lonely else 2 + (bits == 8 and width < 128 and not crowded),
        down_rows=min(512 if lonely else 256, _STEP_BITS // (bits * width)),
        down_stages=2 + lonely,
        warps=8 if long_and_thin and bits == 8 else 4,
        routed_tokens=load.routed_tokens,
        prefetch=8192 if load.group > 2 else 0,
        pipeline="hopper",
        feeders=not crowded and problem.hidden >= 2048,
    )


def _up_prefetch(problem: Problem, load: Load) -> int:
    return 8 * _STEP_BITS // problem.weight_bits if load.one_tile_each else 0


def _quantizing(problem: Problem, load: Load) -> GroupedPlan:
    up, down = problem.packed_layouts

    def waves(layout: PackedLayout) -> float:
        return load.waves(triton.cdiv(layout.stored_rows, 256), problem.device.processors)

    def gemm(layout: PackedLayout, wide: bool, prefetch: int) -> GemmPlan:
        band = 8 if layout.stored_rows >= 3072 and layout.depth >= 2048 and not load.memory_bound else 1
        stages = min(8, (4 if wide else 6) * 128 // layout.panel)
        return GemmPlan(256 if wide else 128, layout.panel, stages, 4, 1, band, prefetch, "hopper")

    # Up must see all the outputs that share a scale. Otherwise, finer work evens out the last wave.
    wide_up = down.panel * up.halves > 128 or (waves(up) >= 2 and up.block_rows != 32)
    wide_down = down.depth <= 256 or waves(down) >= (12 if load.memory_bound else 2 if down.depth >= 2048 else 6)
    down_prefetch = 65536 if load.memory_bound and down.depth >= 256 else 0
    in_turn = load.memory_bound and down.panels == 1  # Work of one step is over sooner than a claim.
    down_gemm = replace(gemm(down, wide_down, down_prefetch), in_turn=in_turn)
    return GroupedPlan(128, gemm(up, wide_up, _up_prefetch(problem, load)), down_gemm, quantize=True, keep=load.keep)


def _decoding(problem: Problem, load: Load) -> GroupedPlan:
    """Narrow tiles need two blocks on a multiprocessor to hide the decoding; wide ones need all its registers."""
    tile = 16 if load.tokens <= 16 else 32 if load.group < 20 else 64 if load.group < 48 else 128

    def gemm(layout: PackedLayout) -> GemmPlan:
        if layout.bits == 4:
            rows, depth, stages = 128 if tile <= 32 else 256, 128, 4 if tile == 128 else 6
        else:
            rows, depth, stages = 128, min(128, layout.group), 6 if tile == 64 else 4
        blocks, widths = 2 if tile <= 32 else 1, 2 if tile == 16 else 3
        pieces = 2 if layout.bits == 4 and tile > 16 else 1
        return GemmPlan(rows, depth, stages, blocks=blocks, pipeline="hopper", widths=widths, pieces=pieces)

    up, down = map(gemm, problem.packed_layouts)
    return GroupedPlan(tile, replace(up, prefetch=_up_prefetch(problem, load) // up.blocks), down, keep=load.keep)
