"""Which plans can run which problems."""

import functools
from collections.abc import Iterator

from ck_moe.layout import PANEL, ROW_GROUP, round_up
from ck_moe.packed import WHOLE, PackedLayout
from ck_moe.plans import GemmPlan, GroupedPlan, OneKernelPlan, Plan, Problem, VectorPlan
from ck_moe.vector_step import Step

_BOOKKEEPING = 2048  # bytes of shared memory for barriers and alignment
_TRANSPOSING = 8192  # and at most this many to turn results from weight rows to token rows
_STEP_REGISTERS = 128


@functools.lru_cache(maxsize=4096)
def find_fault(plan: Plan, problem: Problem) -> str | None:
    """Why this plan cannot run this problem, if it cannot."""
    if isinstance(plan, VectorPlan):
        return next(_vector_faults(plan, problem), None)
    faults = _one_kernel_faults(plan, problem) if isinstance(plan, OneKernelPlan) else _grouped_faults(plan, problem)
    fault = next(faults, None)
    if fault is None and (size := shared_memory(plan, problem)) > problem.device.shared_memory:
        return f"it needs {size} bytes of shared memory, of {problem.device.shared_memory}"
    return fault


def shared_memory(plan: OneKernelPlan | GroupedPlan, problem: Problem) -> int:
    if isinstance(plan, OneKernelPlan):
        return _one_kernel_memory(plan, problem)
    if problem.scheme is None:
        return problem.dtype.itemsize * max(g.stages * g.depth * (g.rows + plan.tile) for g in (plan.up, plan.down))
    up, down = problem.packed_layouts
    return max(_quantized_memory(plan, plan.up, up), _quantized_memory(plan, plan.down, down))


def _one_kernel_memory(plan: OneKernelPlan, problem: Problem) -> int:
    rows = plan.slice * (1 + problem.gated)
    if problem.scheme is not None and plan.pipeline == "hopper":
        up_layout, down_layout = problem.packed_layouts
        up = plan.up_stages * (_block_bytes(up_layout, rows, plan.up_depth) + 2 * plan.tokens * plan.up_depth)
        down = plan.down_stages * _block_bytes(down_layout, plan.down_rows, plan.slice)
        return up + down + plan.tokens * (2 * plan.slice + 4 * max(rows, 16 * plan.warps)) + _BOOKKEEPING
    up = plan.up_stages * plan.up_depth * (rows + plan.tokens)
    down = plan.down_stages * plan.down_rows * plan.slice + plan.tokens * plan.slice
    if plan.pipeline == "hopper":  # both rings at once, and room to lay out the first product anew
        return 2 * (up + down) + 4 * plan.tokens * rows
    return problem.dtype.itemsize * max(up, down + 2 * plan.tokens * plan.down_rows)


def _quantized_memory(plan: GroupedPlan, gemm: GemmPlan, layout: PackedLayout) -> int:
    tokens = plan.tile * (gemm.depth + 4 if plan.quantize else 2 * gemm.depth)
    stages = gemm.stages * (_block_bytes(layout, gemm.rows, gemm.depth) + tokens) + _BOOKKEEPING
    if plan.quantize:
        return stages
    # Triton may pass a decoded tile through shared memory.
    return stages + (_TRANSPOSING if gemm.pipeline == "hopper" else 2 * gemm.rows * gemm.depth)


def _block_bytes(layout: PackedLayout, rows: int, depth: int) -> int:
    scales = max(1, depth // layout.group) * rows // layout.scale_rows * layout.scales_dtype.itemsize
    return rows * depth * layout.bits // 8 + max(256, scales)


def _one_kernel_faults(plan: OneKernelPlan, problem: Problem) -> Iterator[str]:
    decodes, rows = problem.scheme is not None and plan.pipeline == "hopper", plan.slice * (1 + problem.gated)
    yield from _odd_sizes(plan, tokens=(8 if decodes else 16, 64))
    yield from _odd_sizes(plan, slice=(16, 256), up_depth=(16, 512), down_rows=(16, 512))
    yield from _odd_settings(plan, problem, plan.up_stages, plan.down_stages)
    if plan.routed_tokens != 0:
        yield from _odd_sizes(plan, routed_tokens=(1, plan.tokens))
    if decodes:
        yield from _hopper_decoding_faults(problem)
        if plan.slice < 32 or rows > 256 or plan.down_rows < 16 * plan.warps or plan.warps < 4:
            yield "the hopper pipeline needs a slice of 32 to 256 stored rows, 4 warps, and 16 down_rows a warp"
        if plan.up_depth < max(64, 32 * 16 * plan.warps // rows):
            yield "the hopper pipeline needs an up_depth of 64, and 16 x 32 weights of it for each warp"
    elif problem.scheme is not None:
        for layout, depth in zip(problem.packed_layouts, (plan.up_depth, plan.slice), strict=True):
            yield from _depth_faults(layout, depth)
    elif plan.pipeline == "hopper":
        if not all(16 * plan.warps <= size <= 256 for size in (rows, plan.down_rows)) or plan.warps < 4:
            yield "the hopper pipeline needs 4 warps or more, and 16 rows a warp but at most 256 in each GEMM"
        if plan.slice < ROW_GROUP or round_up(problem.intermediate, ROW_GROUP) % plan.slice:
            yield f"the hopper pipeline needs a slice of {ROW_GROUP} or more that divides the intermediate size"
        if problem.hidden % ROW_GROUP or plan.up_depth < PANEL:
            yield f"the hopper pipeline needs a hidden size divisible by {ROW_GROUP} and up_depth {PANEL} or more"
        if problem.hidden % PANEL == 0 and problem.hidden % plan.up_depth:
            yield "the hopper pipeline needs an up_depth that divides the hidden size"


def _vector_faults(plan: VectorPlan, problem: Problem) -> Iterator[str]:
    if not problem.suits_hopper or problem.smoothed:
        yield "a vector plan needs a Hopper GPU, 16-bit activations and no smoothing"
    for product in (plan.up, plan.down):
        yield from _odd_sizes(product, rows=(16, 128), depth=(128, 8192), warps=(1, 16))
    for step in Step.both(plan, problem):
        if step.chunks < step.warps:
            yield f"each warp needs {step.width} columns of one expert in a step"
        if step.registers > _STEP_REGISTERS:
            yield f"a step would hold its weights in {step.registers} registers a thread, of {_STEP_REGISTERS}"


def _grouped_faults(plan: GroupedPlan, problem: Problem) -> Iterator[str]:
    yield from _odd_sizes(plan, tile=(16, 256))
    if plan.quantize:
        yield from _quantize_faults(plan, problem)
    for index, gemm in enumerate((plan.up, plan.down)):
        yield from _odd_sizes(gemm, rows=(32, 256), depth=(16, 256), band=(1, 64))
        yield from _odd_settings(gemm, problem, gemm.stages)
        if problem.scheme is not None:
            faults = _8_bit_faults if plan.quantize else _decoding_faults
            yield from faults(gemm, plan.tile, problem.packed_layouts[index], problem)
        elif gemm.pipeline == "hopper":
            if (gemm.depth, gemm.warps) != (PANEL, 4) or gemm.stages < 2 or gemm.rows < 64 or problem.hidden % 8:
                yield "the hopper pipeline needs depth 64, 4 warps, 2 stages, 64 rows and a hidden size divisible by 8"
            if plan.tile < 128 or plan.tile * gemm.rows > 128 * 256:
                yield "the hopper pipeline needs a tile of 128, or of 256 with at most 128 rows"


def _quantize_faults(plan: GroupedPlan, problem: Problem) -> Iterator[str]:
    if problem.scheme is None or not problem.scheme.quantize_inputs:
        yield "quantize needs a scheme with quantize_inputs"
    elif problem.scheme.format == "fp8" and problem.device.arch not in ("sm90", "interpreter"):
        yield "quantize needs a Hopper GPU for fp8"
    elif plan.up.rows < (rows := problem.packed_layouts[1].panel * (1 + problem.gated)):
        yield f"quantize needs {rows} rows in the up GEMM, to see all outputs that share a scale"


def _8_bit_faults(gemm: GemmPlan, tile: int, layout: PackedLayout, problem: Problem) -> Iterator[str]:
    if not 32 <= gemm.depth <= layout.panel:
        yield f"depth must be from 32 to {layout.panel}, the columns that share a token's scale"
    if gemm.pipeline == "hopper":
        yield from _hidden_faults(problem)
        if (gemm.depth, gemm.warps, tile) != (layout.panel, 4, 128) or gemm.rows < 128 or gemm.stages < 2:
            yield f"the hopper pipeline needs depth {layout.panel}, 4 warps, a tile of 128, 128 rows and 2 stages"
        if layout.block_rows == 1 and layout.group != WHOLE:
            yield "the hopper pipeline needs scales that cover whole rows or blocks of rows"


def _decoding_faults(gemm: GemmPlan, tile: int, layout: PackedLayout, problem: Problem) -> Iterator[str]:
    yield from _depth_faults(layout, gemm.depth)
    if gemm.pipeline == "hopper":
        yield from _hopper_decoding_faults(problem)
        if gemm.warps != 4 or gemm.rows < 128 or gemm.depth < 64 or gemm.stages < 2 or not 1 <= gemm.blocks <= 3:
            yield "the hopper pipeline needs 4 warps, 128 rows, depth 64, 2 stages and 1 to 3 blocks"
        if gemm.widths < 1 or tile >> gemm.widths < 4:
            yield "widths must be 1 or more, and leave 8 tokens in the narrowest"
        if gemm.pieces not in (1, 2, 4) or gemm.depth < 64 * gemm.pieces:
            yield "pieces must be 1, 2 or 4, and leave 64 columns in each"
        if gemm.rows * tile * gemm.blocks * layout.plane_bits > 256 * 128 * 4 or (gemm.blocks > 1 and tile >= 128):
            yield "the hopper pipeline has too few registers for this tile with so many rows and blocks"


def _depth_faults(layout: PackedLayout, depth: int) -> Iterator[str]:
    if depth < 32:
        yield "quantized weights need steps of 32 columns or more"
    if layout.bits == 8 and depth > layout.group:
        yield f"a step of {depth} columns would span several scales, which cover {layout.group} each"


def _hidden_faults(problem: Problem) -> Iterator[str]:
    if problem.hidden % ROW_GROUP:
        yield f"the hopper pipeline needs a hidden size divisible by {ROW_GROUP}"


def _hopper_decoding_faults(problem: Problem) -> Iterator[str]:
    yield from _hidden_faults(problem)
    if problem.smoothed:
        yield "the hopper pipeline applies smoothing only with quantize"


def _odd_sizes(plan: object, **ranges: tuple[int, int]) -> Iterator[str]:
    for name, (low, high) in ranges.items():
        size = getattr(plan, name)
        if not low <= size <= high or size & (size - 1):
            yield f"{name} must be a power of two from {low} to {high}, not {size}"


def _odd_settings(plan: OneKernelPlan | GemmPlan, problem: Problem, *stages: int) -> Iterator[str]:
    yield from _odd_sizes(plan, warps=(1, 16))
    if min(stages) < 1 or min(value for value in vars(plan).values() if isinstance(value, int)) < 0:
        yield "stages must be positive, and no setting negative"
    if plan.pipeline not in ("portable", "hopper"):
        yield f"unknown pipeline {plan.pipeline!r}"
    if plan.pipeline == "hopper" and not problem.suits_hopper:
        yield "the hopper pipeline needs a Hopper GPU and 16-bit activations"
