"""A plan for any problem that has no tuned table. The thresholds come from timings on an H100."""

from collections.abc import Iterator
from dataclasses import replace

import triton

from ck_moe import rule_quantized, rule_twelve_bit
from ck_moe.expected_load import Load
from ck_moe.limits import find_fault
from ck_moe.plans import GemmPlan, GroupedPlan, OneKernelPlan, Plan, Problem
from ck_moe.rule_vector import suits_vectors, vector_plan

# Past this, the uneven finish of the one-kernel form's large blocks costs more than the launches that it saves.
_ONE_KERNEL_BYTES = 400e6
_SHORT_GROUP = 10  # tokens for each expert; below this the portable GEMM is the faster


def guess_plan(problem: Problem, tokens: int) -> Plan:
    """The first candidate that can run; the last ones fit any GPU."""
    return next(runnable_plans(problem, tokens))


def runnable_plans(problem: Problem, tokens: int) -> Iterator[Plan]:
    return (plan for plan in _candidates(problem, Load.expected(problem, tokens)) if not find_fault(plan, problem))


def _candidates(problem: Problem, load: Load) -> Iterator[Plan]:
    if problem.device.arch == "interpreter":
        yield _interpreted(problem, load)
    if load.tokens == 1 and suits_vectors(problem, load):
        yield vector_plan(problem)
    if problem.scheme is None:
        yield from _unquantized(problem, load)
    else:
        yield from (rule_twelve_bit if problem.weight_bits == 12 else rule_quantized).candidates(problem, load)


def _unquantized(problem: Problem, load: Load) -> Iterator[Plan]:
    if load.tokens == 1 or (load.tokens <= 16 and load.weights * problem.dtype.itemsize <= _ONE_KERNEL_BYTES):
        yield from _one_kernel(problem, load)
    up_rows, down_rows = problem.intermediate * (1 + problem.gated), problem.hidden
    if load.group >= _SHORT_GROUP:
        prefetch = 65536 if load.memory_bound else 0
        up = replace(_hopper_gemm(problem, load, up_rows), prefetch=prefetch)
        yield GroupedPlan(128, up, _hopper_gemm(problem, load, down_rows), keep=load.keep)
    # Room for the popular experts of skewed routing, whose weights a second tile would read again.
    tile = min(128, max(16, triton.next_power_of_2(round(2.5 * load.group))))
    up, down = (_portable_gemm(problem, load, tile, rows) for rows in (up_rows, down_rows))
    yield GroupedPlan(tile, up, down, keep=load.keep)
    for gemm in (GemmPlan(64, 64, stages=2), GemmPlan(64, 32, stages=2)):
        yield GroupedPlan(tile, gemm, gemm)


def _portable_gemm(problem: Problem, load: Load, tile: int, weight_rows: int) -> GemmPlan:
    """Two blocks must fit on a multiprocessor, and large ones pay only when there are several waves of them."""
    if tile > 32:
        return GemmPlan(128, 64, band=8)
    waves = load.active_experts * triton.cdiv(weight_rows, 128) / (2 * problem.device.processors)
    return GemmPlan(128 if tile == 16 and waves >= 2 else 64, 128)


def _one_kernel(problem: Problem, load: Load) -> Iterator[OneKernelPlan]:
    """The widest slice that still gives most multiprocessors a block: it leaves the fewest partial sums."""
    processors, routed, blocks = problem.device.processors, load.routed_tokens, load.slices
    widths = [width for width in (128, 64) if blocks(width) >= 0.7 * processors] + [32, 64]
    for width in widths:
        # Blocks must all be resident at once; a block that has a multiprocessor to itself can keep more in flight.
        crowded, lonely = blocks(width) > processors, blocks(width) <= processors / 2
        stages = 2 if crowded else 3
        depth = 64 if width > 32 else 256 if lonely else 128
        rows = max(64, min(256, (8192 if crowded or width == 64 else 16384) // width))
        down_stages = 4 if lonely and width == 32 else 3 if width == 128 else stages
        prefetch = 8192 if load.group > 2 else 0
        plan = OneKernelPlan(16, width, depth, stages, rows, down_stages, 4, routed, prefetch, "hopper")
        yield from (plan, replace(plan, up_depth=64, up_stages=stages * depth // 64))
    routed = 4 if routed else 0
    yield OneKernelPlan(16, max(64, widths[0]), 64, 3, 128, 3, 4, routed)
    yield OneKernelPlan(16, 32, 64, 2, 64, 2, 4, routed)


def _hopper_gemm(problem: Problem, load: Load, weight_rows: int) -> GemmPlan:
    blocks = triton.cdiv(weight_rows, 256)
    waves, memory_bound = load.waves(blocks, problem.device.processors), load.memory_bound
    narrow = weight_rows <= 128 or waves < (8 if memory_bound else 2)  # finer work evens out the last wave
    band = 8 if blocks >= 12 and not memory_bound else 1
    return GemmPlan(128 if narrow else 256, 64, 6 if narrow else 4, blocks=1, band=band, pipeline="hopper")


def _interpreted(problem: Problem, load: Load) -> Plan:
    """The interpreter pays for each block and step, and little for their size."""
    hidden, inner = (min(256, max(32, triton.next_power_of_2(n))) for n in (problem.hidden, problem.intermediate))
    up_depth, down_depth = hidden, inner
    if problem.weight_bits == 8:
        up_depth, down_depth = (layout.panel for layout in problem.packed_layouts)
    if load.tokens <= 16:
        return OneKernelPlan(16, down_depth, up_depth, 1, hidden, 1, routed_tokens=4)
    up = GemmPlan(min(256, inner * (1 + problem.gated)), up_depth, stages=1, blocks=1)
    quantize = problem.scheme is not None and problem.scheme.quantize_inputs
    return GroupedPlan(64, up, GemmPlan(hidden, down_depth, stages=1, blocks=1), quantize)
