"""The Hopper grouped GEMM's multiplying warpgroups, when quantized weights meet 16-bit tokens.

Each decodes half of the block's weight rows, and does so while the other's MMAs run. Tokens are the MMA's columns, and
a short tile takes a narrower instruction.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ck_moe.decoding_hopper import multiply_decoded, sync_product
from ck_moe.epilogues import finish_down, finish_up, load_biases, load_routing_weights
from ck_moe.feeder import Ring, advance, arrive_for_racecheck, await_stage, await_work, release_previous
from ck_moe.fragments import rows_layout
from ck_moe.grouped_output import Targets, output_rows, store_rows
from ck_moe.packed import swap_columns
from ck_moe.streaming import gate_and_up

_SYNC_TOKENS = gl.constexpr(16)  # up to this many take mma.sync


@gluon.jit
def _multiply_tile(
    ring: Ring,
    targets: Targets,
    work: gl.tuple,
    position: gl.tuple,
    W: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
    GEMM: gl.constexpr,
    HALF: gl.constexpr,
    TOKENS: gl.constexpr,
) -> gl.tuple:
    expert, start, count, block = work
    stage, phase = position
    ROWS: gl.constexpr = PLAN.rows // 2
    OUTPUTS: gl.constexpr = ROWS // W.halves
    SYNC: gl.constexpr = TOKENS <= _SYNC_TOKENS
    LAYOUT: gl.constexpr = rows_layout(OUTPUTS, 16)
    row = output_rows(targets, work, gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT))[:, None], GEMM)
    if SYNC:
        product = sync_product(ROWS, PLAN.depth, TOKENS, 4, W)
    else:
        product = gl.zeros((ROWS, TOKENS), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, 16]))
    RESULTS: gl.constexpr = gate_and_up(gl.sum(product, 0) if SYNC else product, W)[0].type.layout
    first = (2 * block + HALF) * OUTPUTS
    outputs = first + gl.arange(0, OUTPUTS, gl.SliceLayout(1, RESULTS))[:, None]
    biases = load_biases(targets.bias, expert, outputs, True, W)
    for _ in range(0, W.depth, PLAN.depth):
        await_stage(ring, stage, phase)
        if not SYNC:
            hopper.fence_async_shared()  # cp.async writes are not ordered with wgmma's reads
        mine, tokens = 2 * stage + HALF, ring.tokens.index(stage).slice(0, TOKENS)
        product = multiply_decoded(product, ring.weights, ring.weight_scales, mine, tokens, W, PLAN.pieces)
        if SYNC:
            arrive_for_racecheck(ring.freed.index(stage))
        stage, phase = advance(stage, phase, PLAN.stages)
        release_previous(ring, stage, True)

    gate, up = gate_and_up(gl.sum(product, 0) if SYNC else product, W)
    line = gl.arange(0, TOKENS, gl.SliceLayout(0, RESULTS))[None, :]
    routing_weight = load_routing_weights(targets.routing_weights, start + line, line < count)
    if GEMM.is_up:
        result = finish_up(gate, up, routing_weight, biases, W, LAYER)
    else:
        result = finish_down(gate, routing_weight, biases, W, LAYER)
    by_token = result.to(W.operand).permute(1, 0)
    by_token = gl.convert_layout(swap_columns(by_token) if W.feeds_strips else by_token, LAYOUT)
    store_rows(targets.out, by_token, row, first, gl.arange(0, OUTPUTS, gl.SliceLayout(0, LAYOUT))[None, :], True, GEMM)
    return stage, phase


@gluon.jit
def decode_and_multiply(
    ring: Ring,
    targets: Targets,
    W: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
    GEMM: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    stage, phase = 0, 0
    work = await_work(ring, stage, phase)
    while work[2] > 0:
        for halvings in gl.static_range(PLAN.widths):
            most, least = GEMM.tile >> halvings, GEMM.tile >> halvings + 1 if halvings < PLAN.widths - 1 else 0
            if (least < work[2]) & (work[2] <= most):
                stage, phase = _multiply_tile(
                    ring, targets, work, (stage, phase), W, LAYER, PLAN, GEMM, HALF, GEMM.tile >> halvings
                )
        work = await_work(ring, stage, phase)
