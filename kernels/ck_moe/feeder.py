"""The ring of shared-memory stages in the Hopper grouped GEMM: the warpgroup that fills it, and how the others use it.

The feeder claims work and loads it: by TMA, or by cp.async where rows are gathered. Each of the two warpgroups that
multiply has its own half of a stage's tokens or, where weights are decoded, of its weights.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ck_moe.fragments import rows_layout
from ck_moe.hopper import (
    block_at,
    block_bytes,
    copy_block,
    copy_cells,
    finish_reads,
    load_scales,
    load_weights,
    sync_warps,
)
from ck_moe.layout import expert_matrix, prefetch_rows
from ck_moe.primitives import below, wait_for_inputs
from ck_moe.tile_walk import load_work

SCALAR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Ring(NamedTuple):
    """Shared memory, by stage. The scales are None where the GEMM has none."""

    tokens: Any
    weights: Any
    token_scales: Any
    weight_scales: Any
    filled: Any
    freed: Any
    notes: Any  # they announce work


class Sources(NamedTuple):
    inputs: Any  # a pointer where rows are gathered, and otherwise a descriptor
    weight_tiles: Any
    input_scales: Any
    scale_tiles: Any
    weights: Any  # a pointer, for prefetching
    slots: Any  # None where the rows are already in order


@gluon.constexpr_function
def fill_arrivals(is_up: bool, packed: bool) -> int:
    """TMA, and each thread that uses cp.async."""
    return 1 + 128 * (is_up or packed)


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def arrive_for_racecheck(barrier: gl.shared_memory_descriptor) -> None:
    """An arrival by each thread that counts for nothing.

    racecheck sees one thread signal for four warps only if a wgmma comes between their accesses and the signal.
    """
    async_copy.mbarrier_arrive(barrier)


@gluon.jit
def post_work(ring: Ring, stage: gl.tensor, work: gl.tuple) -> None:
    """Tell the other warpgroups what work starts at this stage; the stage's barrier publishes it."""
    for i in gl.static_range(4):
        ring.notes.index(4 * stage + i).store(gl.full([1], work[i], gl.int32, SCALAR))
    arrive_for_racecheck(ring.filled.index(stage))
    sync_warps()


@gluon.jit
def _read(notes: gl.shared_memory_descriptor, stage: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    return gl.max(notes.index(4 * stage + FIELD).load(SCALAR), 0)


@gluon.jit
def await_stage(ring: Ring, stage: gl.tensor, phase: gl.tensor, wanted: gl.tensor = True) -> None:
    mbarrier.wait(ring.filled.index(stage), phase, pred=wanted)


@gluon.jit
def await_work(ring: Ring, stage: gl.tensor, phase: gl.tensor) -> gl.tuple:
    """Expert, first sorted slot, slot count and weight block. A count of 0 ends the kernel."""
    await_stage(ring, stage, phase)
    notes = ring.notes
    return _read(notes, stage, 0), _read(notes, stage, 1), _read(notes, stage, 2), _read(notes, stage, 3)


@gluon.jit
def _previous(barriers: gl.shared_memory_descriptor, stage: gl.tensor) -> gl.shared_memory_descriptor:
    return barriers.index(gl.where(stage == 0, barriers.shape[0], stage) - 1)


@gluon.jit
def release_previous(ring: Ring, stage: gl.tensor, wanted: gl.tensor) -> None:
    sync_warps()  # one thread signals for four warps, which must all be done with the stage
    mbarrier.arrive(_previous(ring.freed, stage), pred=wanted)


@gluon.jit
def skip_work(ring: Ring, stage: gl.tensor, phase: gl.tensor, W: gl.constexpr, PLAN: gl.constexpr) -> gl.tuple:
    arrive_for_racecheck(ring.freed.index(stage))
    for _ in range(0, W.depth, PLAN.depth):
        await_stage(ring, stage, phase)
        stage, phase = advance(stage, phase, PLAN.stages)
        release_previous(ring, stage, True)
    return stage, phase


@gluon.jit
def _input_rows(sources: Sources, start: gl.tensor, count: gl.tensor, line: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    if GEMM.is_up and sources.slots is not None:
        row = gl.load(sources.slots + start + line, line < count, 0) // GEMM.slots_per_input
    else:
        row = start + line
    return row.to(gl.int64)


@gluon.jit
def feed(
    ring: Ring, sources: Sources, table: gl.tuple, W: gl.constexpr, PLAN: gl.constexpr, GEMM: gl.constexpr
) -> None:
    inputs, filled, freed = sources.inputs, ring.filled, ring.freed
    tiles, live_tiles, claimed = table
    TOKENS: gl.constexpr = ring.tokens.shape[1]
    TOKEN_PIECES: gl.constexpr = GEMM.tile // TOKENS
    WEIGHT_PIECES: gl.constexpr = 2 // TOKEN_PIECES
    GATHERS: gl.constexpr = GEMM.is_up or GEMM.decodes
    LAYOUT: gl.constexpr = rows_layout(PLAN.depth, ring.tokens.dtype.primitive_bitwidth)
    SCALE_BYTES: gl.constexpr = block_bytes(ring.weight_scales.type) if W.packed else 0
    BYTES: gl.constexpr = WEIGHT_PIECES * (W.planes * block_bytes(ring.weights.type) + SCALE_BYTES)
    HALF_BYTES: gl.constexpr = block_bytes(ring.tokens.type)
    # Work is claimed as late as its latency allows: blocks that share weights then run together and meet in L2.
    CLAIM_AT: gl.constexpr = max(0, (W.depth - 1) // PLAN.depth - 1) * PLAN.depth
    line = gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT))[:, None]
    across = gl.arange(0, PLAN.depth, gl.SliceLayout(0, LAYOUT))[None, :]
    token = gl.arange(0, GEMM.tile, SCALAR)
    stage, phase = 0, 1
    tile_count = gl.load(live_tiles)
    claim = gl.program_id(0)
    work = load_work(tiles, tile_count, claim, W, PLAN)
    if not GEMM.is_up and not GEMM.flat:  # up lets it start once the sort is done, so only its input needs the wait
        prefetch_rows(
            expert_matrix(sources.weights, work[0], W), work[3] * PLAN.rows, work[2] > 0, W, PLAN.rows, PLAN.prefetch
        )
        wait_for_inputs()
    while work[2] > 0:
        expert, start, count, block = work
        both = count > TOKENS
        if PLAN.in_turn:
            claim += gl.num_programs(0)
            work = load_work(tiles, tile_count, claim, W, PLAN)
        if GATHERS:
            first = inputs + _input_rows(sources, start, count, line, GEMM) * GEMM.input_width + across
            if TOKEN_PIECES == 2:
                second = inputs + _input_rows(sources, start, count, line + TOKENS, GEMM) * GEMM.input_width + across
        if sources.input_scales is not None:
            token_scales = sources.input_scales + _input_rows(sources, start, count, token, GEMM) * W.panels
        for k in range(0, W.depth, PLAN.depth):
            mbarrier.wait(freed.index(stage), phase)
            finish_reads(GEMM.decodes)
            if k == 0:
                post_work(ring, stage, (expert, start, count, block))
            arrived = filled.index(stage)
            if GATHERS:
                mbarrier.expect(arrived, BYTES)
            else:
                mbarrier.expect(arrived, BYTES + HALF_BYTES, pred=~both)
                mbarrier.expect(arrived, BYTES + 2 * HALF_BYTES, pred=both)
            for piece in gl.static_range(WEIGHT_PIECES):
                row, index = block * PLAN.rows + piece * PLAN.rows // 2, WEIGHT_PIECES * stage + piece
                load_weights(sources.weight_tiles, expert, row, k, arrived, ring.weights, index, W)
                if W.packed:
                    load_scales(sources.scale_tiles, expert, row, k, arrived, block_at(ring.weight_scales, index), W)
            tokens = ring.tokens.index(TOKEN_PIECES * stage)
            if GATHERS:
                inside = below(k + across, GEMM.input_width, PLAN.depth)
                copy_cells(tokens, first + k, inside & (line < count))
                if TOKEN_PIECES == 2:
                    if both:
                        rest = ring.tokens.index(2 * stage + 1)
                        copy_cells(rest, second + k, inside & (line + TOKENS < count))
            else:
                rest = ring.tokens.index(2 * stage + 1)
                copy_block(inputs, [start, k], arrived, tokens)
                copy_block(inputs, [start + TOKENS, k], arrived, rest, pred=both)
            if sources.input_scales is not None:
                copy_cells(ring.token_scales.index(stage), token_scales + k // W.panel, token < count)
            if GATHERS or GEMM.quantized:
                async_copy.mbarrier_arrive(arrived, increment_count=False)
            stage, phase = advance(stage, phase, PLAN.stages)
            if not PLAN.in_turn and k == CLAIM_AT:
                claim = gl.num_programs(0) + gl.atomic_add(claimed, 1, sem="relaxed")
                work = load_work(tiles, tile_count, claim, W, PLAN)
    mbarrier.wait(freed.index(stage), phase)
    post_work(ring, stage, work)
    mbarrier.arrive(filled.index(stage), count=fill_arrivals(GEMM.is_up, W.packed))
