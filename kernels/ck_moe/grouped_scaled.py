"""The Hopper grouped GEMM's multiplying warpgroups for 8-bit tokens and weights: `grouped_direct.py`, with scales."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ck_moe.epilogues import load_routing_weights
from ck_moe.feeder import Ring, advance, arrive_for_racecheck, await_stage, await_work, release_previous, skip_work
from ck_moe.fragments import outputs_layout
from ck_moe.grouped_direct import finish_product
from ck_moe.grouped_output import Targets, output_rows, store_rows
from ck_moe.hopper import block_at, finish_reads
from ck_moe.layout import swap_digits
from ck_moe.packed import swap_columns
from ck_moe.quantize import quantize, smooth, store_scales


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
    return gl.broadcast(scales[:, None], total)[0]


@gluon.jit
def _start_piece(
    partial: gl.tensor, ring: Ring, stage: gl.tensor, PIECE: gl.constexpr, HALF: gl.constexpr
) -> gl.tensor:
    """Passing the last `partial`, which is not read, stops ptxas from moving its sums below this MMA and spilling."""
    tokens, weights = ring.tokens.index(2 * stage + HALF), ring.weights.index(stage).slice(128 * PIECE, 128)
    return hopper.warpgroup_mma(tokens, weights.permute((1, 0)), partial, use_acc=False, is_async=True)


@gluon.jit
def _piece_scales(
    token_scales: gl.tensor, ring: Ring, stage: gl.tensor, PIECE: gl.constexpr, W: gl.constexpr
) -> gl.tensor:
    if W is not None and W.block_rows > 1:
        COUNT: gl.constexpr = 16 if W.block_rows % (128 // W.halves) else W.halves
        token_scales = _scale_columns(token_scales, ring, stage, PIECE, COUNT, W)
    return token_scales


@gluon.jit
def _add_piece(total: gl.tensor, running: gl.tensor, scales: gl.tensor) -> gl.tuple:
    partial = hopper.warpgroup_mma_wait(0, (running,))
    # Impure, or LLVM moves it below the next MMA, and the registers run out.
    operands = partial.to(gl.float32), scales, total
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, False, 1), partial


@gluon.jit
def product_of_8_bits(
    ring: Ring,
    stage: gl.tensor,
    phase: gl.tensor,
    steps: gl.tensor,
    W: gl.constexpr,
    GATHERED: gl.constexpr,
    HALF: gl.constexpr,
) -> gl.tuple:
    """Half a tile, from the stage that has just arrived on. Returns it with the next stage and phase.

    W is None where the weights have no scales.

    The tensor core's own fp8 sums are coarse, and pieces of 128 stored rows leave registers for sums in fp32. The
    tensor core rests unless those take less time than the other warpgroup's MMA, so all else happens under an MMA.
    """
    TOKENS: gl.constexpr = ring.tokens.shape[1]
    STAGES: gl.constexpr = ring.weights.shape[0]
    WIDE: gl.constexpr = ring.weights.shape[1] == 256
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32])
    left, right = gl.zeros((TOKENS, 128), gl.float32, MMA), gl.zeros((TOKENS, 128), gl.float32, MMA)
    partial = gl.zeros((TOKENS, 128), gl.int32 if ring.tokens.dtype.is_int() else gl.float32, MMA)
    if GATHERED:
        hopper.fence_async_shared()  # cp.async writes are not ordered with wgmma's reads
    for step in range(steps):
        running = _start_piece(partial, ring, stage, 0, HALF)
        release_previous(ring, stage, step > 0)
        token_scales = _token_scales(ring, stage, left, HALF)
        scales = _piece_scales(token_scales, ring, stage, 0, W)
        if WIDE:
            left, partial = _add_piece(left, running, scales)
            running = _start_piece(partial, ring, stage, 1, HALF)
            scales = _piece_scales(token_scales, ring, stage, 1, W)
        stage, phase = advance(stage, phase, STAGES)
        await_stage(ring, stage, phase, step < steps - 1)
        if GATHERED:
            hopper.fence_async_shared()
        if WIDE:
            right, partial = _add_piece(right, running, scales)
        else:
            left, partial = _add_piece(left, running, scales)
    last = gl.where(stage == 0, STAGES, stage) - 1
    if W is not None and W.block_rows == 1:  # a scale for each row: once is enough, from the last stage
        left = _scale_columns(left, ring, last, 0, 128, W)
        if WIDE:
            right = _scale_columns(right, ring, last, 1, 128, W)
    finish_reads(W is not None)  # Earlier stages need none: their scales went into sums before the next MMA.
    arrive_for_racecheck(ring.freed.index(last))
    release_previous(ring, stage, True)
    return gl.join(left, right).permute(0, 2, 1).reshape(TOKENS, 256) if WIDE else left, stage, phase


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
    LAYOUT: gl.constexpr = outputs_layout(TOKENS, OUTPUTS)
    line = HALF * TOKENS + gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, OUTPUTS, gl.SliceLayout(0, LAYOUT))[None, :]

    stage, phase = 0, 0
    work = await_work(ring, stage, phase)
    while work[2] > 0:
        expert, start, count, block = work
        if count > HALF * TOKENS:
            row = output_rows(targets, work, line, GEMM)
            total, stage, phase = product_of_8_bits(ring, stage, phase, STEPS, W, GEMM.is_up, HALF)
            outputs = block * OUTPUTS + (column if GEMM.flat else swap_digits(column))
            routing_weight = load_routing_weights(targets.routing_weights, start + line, line < count)
            result = finish_product(total, routing_weight, targets, expert, row, outputs, W, LAYER, GEMM)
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
