"""The grouped GEMM for 16-bit weights on Hopper, in Gluon. It computes what `grouped._grouped_kernel` does.

One warpgroup claims work and fills a ring of shared-memory stages: by TMA, or by cp.async where rows are gathered.
Two others each multiply half of the token tile. Tokens are the MMA's rows here, so a short tile leaves one of them
idle and costs about half. A tile's results wait in registers, and are stored while the next tile is multiplied.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from ck_moe.epilogues import finish_down, finish_up
from ck_moe.hopper import allocate_barriers, allocate_blocks, load_weights, sync_warps
from ck_moe.layout import expert_matrix, prefetch_rows
from ck_moe.primitives import below, start_next_kernel, wait_for_inputs
from ck_moe.tile_walk import load_work, weight_blocks

_SCALAR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.constexpr_function
def _output_layout(tokens: int, outputs: int) -> Any:
    """Where wgmma leaves its results once the row shuffle is undone: eight neighbours in each thread."""
    columns = [[0, 1 << bit] for bit in range(outputs.bit_length() - 1) if bit not in (3, 4)]
    rows = [[8, 0]] + [[1 << bit, 0] for bit in range(6, tokens.bit_length() - 1)]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(columns + rows, lanes, [[16, 0], [32, 0]], [], [tokens, outputs])


@gluon.jit
def _unshuffle(product: gl.tensor, W: gl.constexpr, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Gate and up [tokens, outputs] from columns in stored order. No data moves."""
    TOKENS: gl.constexpr = product.shape[0]
    OUTPUTS: gl.constexpr = product.shape[1] // W.halves
    digits = product.reshape(TOKENS, OUTPUTS // 32, W.halves, 4, 4, 2).permute(0, 1, 4, 3, 5, 2)
    if W.gated:
        gate, up = gl.split(digits.reshape(TOKENS, OUTPUTS, 2))
    else:
        gate = digits.reshape(TOKENS, OUTPUTS)
        up = gate
    return gl.convert_layout(gate, LAYOUT, assert_trivial=True), gl.convert_layout(up, LAYOUT, assert_trivial=True)


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _sources(
    x: gl.tensor, slots: gl.tensor, count: gl.tensor, line: gl.tensor, LAYER: gl.constexpr, WIDTH: gl.constexpr
) -> gl.tensor:
    return x + (gl.load(slots + line, line < count, 0) // LAYER.top_k).to(gl.int64) * WIDTH


@gluon.jit
def _post(notes: gl.shared_memory_descriptor, stage: gl.tensor, work: gl.tuple) -> None:
    """Tell the other warpgroups what work starts at this stage; the stage's barrier publishes it."""
    for i in gl.static_range(4):
        notes.index(4 * stage + i).store(gl.full([1], work[i], gl.int32, _SCALAR))
    sync_warps()


@gluon.jit
def _read(notes: gl.shared_memory_descriptor, stage: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    return gl.max(notes.index(4 * stage + FIELD).load(_SCALAR), 0)


@gluon.jit
def _await_work(ring: gl.tuple, stage: gl.tensor, phase: gl.tensor) -> gl.tuple:
    _, _, filled, _, notes = ring
    mbarrier.wait(filled.index(stage), phase)
    return _read(notes, stage, 0), _read(notes, stage, 1), _read(notes, stage, 2), _read(notes, stage, 3)


@gluon.jit
def _produce(
    ring: gl.tuple,
    weights: tma.tensor_descriptor,
    inputs: gl.base_value,
    slots: gl.tensor,
    tiles: gl.tensor,
    live_tiles: gl.tensor,
    claimed: gl.tensor,
    W: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
    IS_UP: gl.constexpr,
) -> None:
    token_stages, weight_stages, filled, freed, notes = ring
    TOKENS: gl.constexpr = token_stages.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    WEIGHT_BYTES: gl.constexpr = PLAN.rows * PLAN.depth * 2
    HALF_BYTES: gl.constexpr = TOKENS * PLAN.depth * 2
    # Work is claimed as late as its latency allows: blocks that share weights then run together and meet in L2.
    CLAIM_AT: gl.constexpr = max(0, (W.depth - 1) // PLAN.depth - 1) * PLAN.depth
    line = gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT))[:, None]
    across = gl.arange(0, PLAN.depth, gl.SliceLayout(0, LAYOUT))[None, :]
    stage, phase = 0, 1
    tile_count = gl.load(live_tiles)
    work = load_work(tiles, tile_count, gl.program_id(0), W, PLAN)
    while work[2] > 0:
        expert, start, count, block = work
        both = count > TOKENS
        if IS_UP:
            first = _sources(inputs, slots + start, count, line, LAYER, W.depth) + across
            second = _sources(inputs, slots + start, count, line + TOKENS, LAYER, W.depth) + across
        for k in range(0, W.depth, PLAN.depth):
            mbarrier.wait(freed.index(stage), phase)
            if k == 0:
                _post(notes, stage, (expert, start, count, block))
            arrived = filled.index(stage)
            halves = token_stages.index(2 * stage), token_stages.index(2 * stage + 1)
            if IS_UP:
                mbarrier.expect(arrived, WEIGHT_BYTES)
            else:
                mbarrier.expect(arrived, WEIGHT_BYTES + HALF_BYTES, pred=~both)
                mbarrier.expect(arrived, WEIGHT_BYTES + 2 * HALF_BYTES, pred=both)
            load_weights(weights, expert, block * PLAN.rows, k, arrived, weight_stages.index(stage), W)
            if IS_UP:
                inside = below(k + across, W.depth, PLAN.depth)
                async_copy.async_copy_global_to_shared(halves[0], first + k, inside & (line < count))
                if both:
                    async_copy.async_copy_global_to_shared(halves[1], second + k, inside & (line + TOKENS < count))
                async_copy.mbarrier_arrive(arrived, increment_count=False)
            else:
                tma.async_copy_global_to_shared(inputs, [start, k], arrived, halves[0])
                tma.async_copy_global_to_shared(inputs, [start + TOKENS, k], arrived, halves[1], pred=both)
            stage, phase = _advance(stage, phase, PLAN.stages)
            if k == CLAIM_AT:
                index = gl.num_programs(0) + gl.atomic_add(claimed, 1, sem="relaxed")
                work = load_work(tiles, tile_count, index, W, PLAN)
    mbarrier.wait(freed.index(stage), phase)
    _post(notes, stage, work)
    mbarrier.arrive(filled.index(stage), count=1 + 128 * IS_UP)


@gluon.jit
def _release_previous(freed: gl.shared_memory_descriptor, stage: gl.tensor, wanted: gl.tensor) -> None:
    sync_warps()  # one thread signals for four warps, which must all be done with the stage
    mbarrier.arrive(freed.index(gl.where(stage == 0, freed.shape[0], stage) - 1), pred=wanted)


@gluon.jit
def _consume(
    ring: gl.tuple,
    bias: gl.tensor,
    out: gl.tensor,
    slots: gl.tensor,
    routing_weights: gl.tensor,
    W: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
    WIDTH: gl.constexpr,
    IS_UP: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    token_stages, weight_stages, filled, freed, _ = ring
    TOKENS: gl.constexpr = token_stages.shape[1]
    OUTPUTS: gl.constexpr = PLAN.rows // W.halves
    STEPS: gl.constexpr = (W.depth + PLAN.depth - 1) // PLAN.depth
    STORED_PER_STEP: gl.constexpr = (OUTPUTS // 32 + STEPS - 1) // STEPS * 32
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PLAN.rows, 16])
    LAYOUT: gl.constexpr = _output_layout(TOKENS, OUTPUTS)
    line = HALF * TOKENS + gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, OUTPUTS, gl.SliceLayout(0, LAYOUT))[None, :]

    held = gl.zeros((TOKENS, OUTPUTS), out.dtype.element_ty, LAYOUT)
    held_row, held_first = line * 0 - 1, 0
    stage, phase = 0, 0
    expert, start, count, block = _await_work(ring, stage, phase)
    while count > 0:
        if count > HALF * TOKENS:
            live = line < count
            row = gl.where(live, start + line, -1) if IS_UP else gl.load(slots + start + line, live, -1)
            routing_weight = gl.load(routing_weights + start + line, live, 0.0)
            product = hopper.warpgroup_mma_init(gl.zeros((TOKENS, PLAN.rows), gl.float32, MMA))
            for step in range(STEPS):
                mbarrier.wait(filled.index(stage), phase)
                if IS_UP:
                    hopper.fence_async_shared()  # cp.async writes are not ordered with wgmma's reads
                _store(out, held, held_row, held_first, column, column // STORED_PER_STEP == step, WIDTH)
                operands = token_stages.index(2 * stage + HALF), weight_stages.index(stage).permute((1, 0))
                product = hopper.warpgroup_mma(operands[0], operands[1], product, use_acc=step > 0, is_async=True)
                product = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (product,)))
                _release_previous(freed, stage, step > 0)
                stage, phase = _advance(stage, phase, PLAN.stages)
            gate, up = _unshuffle(hopper.warpgroup_mma_wait(0, (product,)), W, LAYOUT)
            _release_previous(freed, stage, True)
            held_row, held_first = row, block * OUTPUTS
            if IS_UP:
                result = finish_up(gate, up, routing_weight, bias, expert, held_first + column, W, LAYER)
            else:
                result = finish_down(gate, routing_weight, bias, True, expert, held_first + column, W, LAYER)
            held = result.to(out.dtype.element_ty)
        else:
            for _step in range(STEPS):
                mbarrier.wait(filled.index(stage), phase)
                stage, phase = _advance(stage, phase, PLAN.stages)
                _release_previous(freed, stage, True)
        expert, start, count, block = _await_work(ring, stage, phase)
    _store(out, held, held_row, held_first, column, True, WIDTH)


@gluon.jit
def _store(
    out: gl.tensor,
    values: gl.tensor,
    row: gl.tensor,
    first: gl.tensor,
    column: gl.tensor,
    wanted: gl.tensor,
    WIDTH: gl.constexpr,
) -> None:
    inside = (row >= 0) & below(first + column, WIDTH, values.shape[1]) & wanted
    gl.store(out + (row.to(gl.int64) * WIDTH + first) + column, values, inside)


@gluon.jit
def grouped_kernel(
    weight_tiles: tma.tensor_descriptor,
    inputs: gl.base_value,
    weights: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    slots: gl.tensor,
    routing_weights: gl.tensor,
    tiles: gl.tensor,
    live_tiles: gl.tensor,
    claimed: gl.tensor,
    W: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
    TILE: gl.constexpr,
    OUT_WIDTH: gl.constexpr,
    IS_UP: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = out.dtype.element_ty
    token_stages = gl.allocate_shared_memory(DTYPE, [2 * PLAN.stages, TILE // 2, PLAN.depth], weight_tiles.layout)
    notes = gl.allocate_shared_memory(gl.int32, [4 * PLAN.stages, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    filled = allocate_barriers(PLAN.stages, 1 + 128 * IS_UP)  # TMA, and each thread that gathers
    ring = token_stages, allocate_blocks(weight_tiles, PLAN.stages), filled, allocate_barriers(PLAN.stages, 2), notes
    hopper.fence_async_shared()
    # While the kernel before this one finishes, guess that each expert has one tile and start on its weights.
    BLOCKS: gl.constexpr = weight_blocks(W.stored_rows, PLAN.rows)
    guess, row = gl.program_id(0) // BLOCKS, gl.program_id(0) % BLOCKS * PLAN.rows
    prefetch_rows(expert_matrix(weights, guess, W), row, guess < LAYER.experts, W, PLAN.rows, PLAN.prefetch)
    wait_for_inputs()
    start_next_kernel()
    gl.warp_specialize(
        [
            (_consume, (ring, bias, out, slots, routing_weights, W, LAYER, PLAN, OUT_WIDTH, IS_UP, gl.constexpr(0))),
            (_consume, (ring, bias, out, slots, routing_weights, W, LAYER, PLAN, OUT_WIDTH, IS_UP, gl.constexpr(1))),
            (_produce, (ring, weight_tiles, inputs, slots, tiles, live_tiles, claimed + IS_UP, W, LAYER, PLAN, IS_UP)),
        ],
        [4, 4],
        [224, 56],
    )
