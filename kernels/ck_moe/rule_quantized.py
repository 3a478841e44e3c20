"""The rule of thumb for quantized weights: candidate plans, best first. The thresholds come from timings on an H100."""

from collections.abc import Iterator
from dataclasses import replace

import triton

from ck_moe.expected_load import Load
from ck_moe.plans import GemmPlan, GroupedPlan, OneKernelPlan, Plan, Problem

_ONE_KERNEL_WEIGHTS = 400e6
_PARTIAL_SUMS_WEIGHTS = 60e6  # the same past 8 tokens, unless one slice spans the intermediate size
_QUANTIZED_GROUP = 3  # tokens for each expert; below this 16-bit activations are as fast
_MEMORY_BOUND_GROUP = 96
_KEPT_BYTES = 24e6  # of expert outputs


def candidates(problem: Problem, load: Load) -> Iterator[Plan]:
    tile = 8 if load.tokens <= 8 else 16
    most = _ONE_KERNEL_WEIGHTS if tile == 8 or problem.intermediate <= 128 else _PARTIAL_SUMS_WEIGHTS
    few = load.tokens == 1 or (load.tokens <= 16 and load.weights <= most)
    keep = 2 * load.tokens * problem.top_k * problem.hidden <= _KEPT_BYTES
    if few:
        yield _one_kernel(problem, load, tile)
    up_gemm, down_gemm = _quantizing(problem, load)
    quantizing = GroupedPlan(128, up_gemm, down_gemm, quantize=True, keep=keep)
    if load.group >= _QUANTIZED_GROUP:
        yield quantizing
    yield replace(_decoding(problem, load), keep=keep)
    if not few:
        yield quantizing

    up, down = (min(64, layout.group) for layout in problem.packed_layouts)
    if few:
        yield OneKernelPlan(16, down, up, 2, 64, 2, 4, routed_tokens=4 if load.routed_tokens else 0)
    tile = min(64, max(16, triton.next_power_of_2(round(2.5 * load.group))))
    yield GroupedPlan(tile, GemmPlan(64, up, stages=2), GemmPlan(64, down, stages=2))


def _one_kernel(problem: Problem, load: Load, tile: int) -> OneKernelPlan:
    """Steps of 16 KiB and short rings: more in flight only delays the first step."""
    processors, bits = problem.device.processors, problem.weight_bits
    width = next((width for width in (128, 64) if load.slices(width) >= 0.7 * processors), 32)
    lonely, crowded = load.slices(width) <= processors, load.slices(width) > 2 * processors
    depth = min(512, 2**17 // (bits * width * (1 + problem.gated)))
    rows = min(512 if lonely else 256, 2**17 // (bits * width))
    stages = 3 + (width == 128) if lonely else 2 + (bits == 8 and width < 128 and not crowded), 2 + lonely
    prefetch = 8192 if load.group > 2 else 0
    sizes = tile, width, depth, stages[0], rows, stages[1]
    return OneKernelPlan(*sizes, 4, load.routed_tokens, prefetch, "hopper", feeders=not crowded, keep=True)


def _prefetch(problem: Problem, load: Load) -> int:
    """Up's guess at its first weights is right only when most experts have one tile."""
    return 2**20 // problem.weight_bits if 1.5 <= load.group <= _MEMORY_BOUND_GROUP else 0


def _quantizing(problem: Problem, load: Load) -> Iterator[GemmPlan]:
    for layout, is_up in zip(problem.packed_layouts, (True, False), strict=True):
        blocks, memory_bound = triton.cdiv(layout.stored_rows, 256), load.group <= _MEMORY_BOUND_GROUP
        waves = load.active_experts * max(1.0, load.group / 128 + 0.5) * blocks / problem.device.processors
        if is_up:  # it must see all the outputs that share a scale
            wide = problem.packed_layouts[1].panel * layout.halves > 128 or (waves >= 2 and layout.block_rows != 32)
        else:  # finer work evens out the last wave
            wide = layout.depth <= 256 or waves >= (12 if memory_bound else 2 if layout.depth >= 2048 else 6)
        stages = min(8, (4 if wide else 6) * 128 // layout.panel)
        band = 8 if blocks >= 12 and layout.depth >= 2048 and not memory_bound else 1
        prefetch = _prefetch(problem, load) if is_up else 0
        yield GemmPlan(256 if wide else 128, layout.panel, stages, 4, 1, band, prefetch, "hopper")


def _decoding(problem: Problem, load: Load) -> GroupedPlan:
    """Narrow tiles need two blocks on a multiprocessor to hide the decoding; wide ones need all its registers."""
    tile = 16 if load.tokens <= 16 else 32 if load.group < 20 else 64 if load.group < 48 else 128
    gemms = []
    for layout in problem.packed_layouts:
        depth = min(128, layout.group) if layout.bits == 8 else 128
        if tile <= 32:
            gemm = GemmPlan(128, depth, 4 if layout.bits == 8 else 6, blocks=2, widths=2 if tile == 16 else 3)
        else:
            gemm = GemmPlan(256 if layout.bits == 4 else 128, depth, 4 if tile == 128 else 6, blocks=1, widths=3)
        gemms.append(replace(gemm, pipeline="hopper"))
    return GroupedPlan(tile, replace(gemms[0], prefetch=_prefetch(problem, load) // gemms[0].blocks), gemms[1])
