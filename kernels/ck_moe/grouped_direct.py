"""The Hopper grouped GEMM's multiplying warpgroups, when tokens and weights have one 16-bit type.

Tokens are the MMA's rows, half a tile for each warpgroup, so a short tile leaves one idle and costs about half.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ck_moe.epilogues import finish_down, finish_up, load_biases, load_routing_weights
from ck_moe.feeder import Ring, advance, await_stage, await_work, release_previous, skip_work
from ck_moe.flat.epilogue import finish_flat
from ck_moe.fragments import outputs_layout
from ck_moe.grouped_output import Targets, output_rows, store_rows
from ck_moe.primitives import below


@gluon.jit
def finish_product(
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
    biases = load_biases(targets.bias, expert, outputs, True, W)
    if GEMM.flat:
        inside = below(outputs, GEMM.output_width, OUTPUTS)
        result = finish_flat(gate, targets.extras, expert, row, outputs, inside, GEMM.output_width)
    elif GEMM.is_up:
        result = finish_up(gate, up, routing_weight, biases, W, LAYER)
    else:
        result = finish_down(gate, routing_weight, biases, W, LAYER)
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
            result = finish_product(total, routing_weight, targets, expert, row, held_first + column, W, LAYER, GEMM)
            held = result.to(out.dtype.element_ty)
        else:
            stage, phase = skip_work(ring, stage, phase, W, PLAN)
        work = await_work(ring, stage, phase)
    store_rows(out, held, held_row, held_first, column, True, GEMM)
