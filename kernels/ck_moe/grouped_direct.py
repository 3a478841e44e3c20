"""The Hopper grouped GEMM's multiplying warpgroups, when tokens and weights have one type that wgmma reads.

Tokens are the MMA's rows, half a tile for each warpgroup, so a short tile leaves one idle and costs about half.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ck_moe.epilogues import finish_down, finish_up, load_routing_weights
from ck_moe.feeder import Ring, advance, await_stage, await_work, release_previous, skip_work
from ck_moe.flat_epilogue import finish_flat
from ck_moe.fragments import outputs_layout
from ck_moe.grouped_output import Targets, output_rows, store_rows
from ck_moe.hopper import block_at
from ck_moe.layout import swap_digits
from ck_moe.packed import swap_columns
from ck_moe.primitives import below
from ck_moe.quantize import quantize, smooth, store_scales


@gluon.jit
def _finish(
    product: gl.tensor,
    routing_weight: gl.tensor,
    targets: Targets,
    expert: gl.tensor,
    row: gl.tensor,
    outputs: gl.tensor,
    W: gl.constexpr,
    LAYER: gl.constexpr,
    GEMM: gl.constexpr,
) -> gl.tensor:
    """From stored rows on the columns to results in `outputs_layout`. No data moves."""
    TOKENS: gl.constexpr = product.shape[0]
    OUTPUTS: gl.constexpr = product.shape[1] // W.halves
    LAYOUT: gl.constexpr = outputs.type.layout
    if W.packed:
        digits = product.reshape(TOKENS, OUTPUTS // 32, 4, W.halves, 4, 2).permute(0, 1, 4, 2, 5, 3)
    else:
        digits = product.reshape(TOKENS, OUTPUTS // 32, W.halves, 4, 4, 2).permute(0, 1, 4, 3, 5, 2)
    if W.gated:
        gate, up = gl.split(digits.reshape(TOKENS, OUTPUTS, 2))
    else:
        gate = digits.reshape(TOKENS, OUTPUTS)
        up = gate
    gate, up = gl.convert_layout(gate, LAYOUT, assert_trivial=True), gl.convert_layout(up, LAYOUT, assert_trivial=True)
    if GEMM.flat:
        inside = below(outputs, GEMM.output_width, OUTPUTS)
        result = finish_flat(gate, targets.extras, expert, row, outputs, inside, GEMM.output_width)
    elif GEMM.is_up:
        result = finish_up(gate, up, routing_weight, targets.bias, expert, outputs, W, LAYER)
    else:
        result = finish_down(gate, routing_weight, targets.bias, True, expert, outputs, W, LAYER)
    return result


@gluon.jit
def multiply_16_bits(
    ring: Ring,
    targets: Targets,
    W: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
    GEMM: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    """A tile's results wait in registers, and are stored while the next tile is multiplied."""
    out = targets.out
    TOKENS: gl.constexpr = GEMM.tile // 2
    OUTPUTS: gl.constexpr = PLAN.rows // W.halves
    STEPS: gl.constexpr = (W.depth + PLAN.depth - 1) // PLAN.depth
    STORED_PER_STEP: gl.constexpr = (OUTPUTS // 32 + STEPS - 1) // STEPS * 32
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PLAN.rows, 16])
    LAYOUT: gl.constexpr = outputs_layout(TOKENS, OUTPUTS)
    line = HALF * TOKENS + gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, OUTPUTS, gl.SliceLayout(0, LAYOUT))[None, :]

    held = gl.zeros((TOKENS, OUTPUTS), out.dtype.element_ty, LAYOUT)
    held_row, held_first = line * 0 - 1, 0
    stage, phase = 0, 0
    work = await_work(ring, stage, phase)
    while work[2] > 0:
        expert, start, count, block = work
        if count > HALF * TOKENS:
            row = output_rows(targets, work, line, GEMM)
            routing_weight = load_routing_weights(targets.routing_weights, start + line, line < count)
            product = hopper.warpgroup_mma_init(gl.zeros((TOKENS, PLAN.rows), gl.float32, MMA))
            for step in range(STEPS):
                await_stage(ring, stage, phase)
                if GEMM.is_up:
                    hopper.fence_async_shared()  # cp.async writes are not ordered with wgmma's reads
                store_rows(out, held, held_row, held_first, column, column // STORED_PER_STEP == step, GEMM)
                operands = ring.tokens.index(2 * stage + HALF), ring.weights.index(stage).permute((1, 0))
                product = hopper.warpgroup_mma(operands[0], operands[1], product, use_acc=step > 0, is_async=True)
                product = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (product,)))
                release_previous(ring, stage, step > 0)
                stage, phase = advance(stage, phase, PLAN.stages)
            total = hopper.warpgroup_mma_wait(0, (product,))
            release_previous(ring, stage, True)
            held_row, held_first = row, block * OUTPUTS
            result = _finish(total, routing_weight, targets, expert, row, held_first + column, W, LAYER, GEMM)
            held = result.to(out.dtype.element_ty)
        else:
            stage, phase = skip_work(ring, stage, phase, W, PLAN)
        work = await_work(ring, stage, phase)
    store_rows(out, held, held_row, held_first, column, True, GEMM)


@gluon.jit
def _scale_columns(
    values: gl.tensor, ring: Ring, stage: gl.tensor, PIECE: gl.constexpr, COUNT: gl.constexpr, W: gl.constexpr
) -> gl.tensor:
    """[tokens, 128 stored rows] times the first COUNT of their scales, repeated as often as it takes."""
    TOKENS: gl.constexpr = values.shape[0]
    runs = values.reshape(TOKENS, 128 // W.scale_rows // COUNT, COUNT, W.scale_rows).permute(0, 1, 3, 2)
    flat = runs.reshape(1, TOKENS * 128 // COUNT, COUNT)
    scales = block_at(ring.weight_scales, stage).slice(PIECE * 128 // W.scale_rows, COUNT, 2).load(flat.type.layout)
    scaled = (flat * scales).reshape(runs.shape).permute(0, 1, 3, 2).reshape(values.shape)
    return gl.convert_layout(scaled, values.type.layout, assert_trivial=True)


@gluon.jit
def _token_scales(ring: Ring, stage: gl.tensor, total: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    TOKENS: gl.constexpr = total.shape[0]
    LAYOUT: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    if ring.token_scales is None:
        scales = gl.full([TOKENS], 1.0, gl.float32, LAYOUT)
    else:
        scales = ring.token_scales.index(stage).slice(HALF * TOKENS, TOKENS).load(LAYOUT)
    return scales[:, None]


@gluon.jit
def _add_step(
    total: gl.tensor,
    ring: Ring,
    stage: gl.tensor,
    token_scale: gl.tensor,
    PIECE: gl.constexpr,
    HALF: gl.constexpr,
    W: gl.constexpr,
) -> gl.tensor:
    """128 stored rows at a time leave registers for the fp32 sum; the tensor core's own fp8 sums are coarser."""
    tokens, weights = ring.tokens.index(2 * stage + HALF), ring.weights.index(stage).slice(128 * PIECE, 128)
    MMA: gl.constexpr = total.type.layout
    partial = gl.zeros(total.shape, gl.int32 if tokens.dtype.is_int() else gl.float32, MMA)
    running = hopper.warpgroup_mma(tokens, weights.permute((1, 0)), partial, use_acc=False, is_async=True)
    factor = gl.broadcast(token_scale, total)[0]
    if W.block_rows > 1:
        factor = _scale_columns(factor, ring, stage, PIECE, 16 if W.block_rows % (128 // W.halves) else W.halves, W)
    partial = hopper.warpgroup_mma_wait(0, (running,))
    # Impure, or LLVM moves it below the next MMA, and the registers run out.
    operands = partial.to(gl.float32), factor, total
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, False, 1)


@gluon.jit
def multiply_8_bits(
    ring: Ring,
    targets: Targets,
    W: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
    GEMM: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    """An MoE layer's results come in `swap_digits` order, which is what the down GEMM reads and `combine` undoes."""
    out = targets.out
    TOKENS: gl.constexpr = GEMM.tile // 2
    OUTPUTS: gl.constexpr = PLAN.rows // W.halves
    STEPS: gl.constexpr = (W.depth + PLAN.depth - 1) // PLAN.depth
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32])
    LAYOUT: gl.constexpr = outputs_layout(TOKENS, OUTPUTS)
    line = HALF * TOKENS + gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, OUTPUTS, gl.SliceLayout(0, LAYOUT))[None, :]

    stage, phase = 0, 0
    work = await_work(ring, stage, phase)
    while work[2] > 0:
        expert, start, count, block = work
        if count > HALF * TOKENS:
            row = output_rows(targets, work, line, GEMM)
            left = gl.zeros((TOKENS, 128), gl.float32, MMA)
            right = gl.zeros((TOKENS, 128), gl.float32, MMA)
            for step in range(STEPS):
                await_stage(ring, stage, phase)
                if GEMM.is_up:
                    hopper.fence_async_shared()  # cp.async writes are not ordered with wgmma's reads
                token_scale = _token_scales(ring, stage, left, HALF)
                left = _add_step(left, ring, stage, token_scale, 0, HALF, W)
                if PLAN.rows == 256:
                    await_stage(ring, stage, phase)  # passes at once, but ptxas moves no sums across it
                    right = _add_step(right, ring, stage, token_scale, 1, HALF, W)
                stage, phase = advance(stage, phase, PLAN.stages)
                release_previous(ring, stage, W.block_rows > 1 or step < STEPS - 1)
            if W.block_rows == 1:  # a scale for each row: once is enough, from the last stage
                last = gl.where(stage == 0, PLAN.stages, stage) - 1
                left = _scale_columns(left, ring, last, 0, 128, W)
                if PLAN.rows == 256:
                    right = _scale_columns(right, ring, last, 1, 128, W)
                release_previous(ring, stage, True)

            total = gl.join(left, right).permute(0, 2, 1).reshape(TOKENS, 256) if PLAN.rows == 256 else left
            outputs = block * OUTPUTS + (column if GEMM.flat else swap_digits(column))
            routing_weight = load_routing_weights(targets.routing_weights, start + line, line < count)
            result = _finish(total, routing_weight, targets, expert, row, outputs, W, LAYER, GEMM)
            if GEMM.is_up:
                result = smooth(result, targets.smoothing, expert, outputs, W.rows)
                codes, scales = quantize(result, out.dtype.element_ty, GEMM.output_panel)
                SCALES: gl.constexpr = scales.type.layout
                scale_row = gl.convert_layout(gl.max(row, 1), gl.SliceLayout(1, SCALES))[:, None].to(gl.int64)
                across = gl.arange(0, scales.shape[1], gl.SliceLayout(0, SCALES))
                store_scales(targets.scales, scales, scale_row, scale_row >= 0, block, across, GEMM)
                result = gl.convert_layout(codes, LAYOUT, assert_trivial=True)
            elif targets.slots is None and not GEMM.flat:  # no `combine` follows
                result = gl.convert_layout(swap_columns(result.to(out.dtype.element_ty)), LAYOUT)
            store_rows(out, result, row, block * OUTPUTS, column, True, GEMM)
        else:
            stage, phase = skip_work(ring, stage, phase, W, PLAN)
        work = await_work(ring, stage, phase)
