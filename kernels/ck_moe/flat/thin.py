"""The contiguous and masked flatmm on Hopper for groups of few rows, in Gluon.

It waits on memory alone, so blocks are one warpgroup that fills its own ring, and several share a multiprocessor.
Weights go on the MMA's rows and come by TMA. The live rows of the input and the scales come by cp.async.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from ck_moe.feeder import SCALAR, advance
from ck_moe.flat.epilogue import Extras
from ck_moe.flat.walk import Grouping, Operands, RowTile, live_rows, store_tile, walk_tiles
from ck_moe.fragments import rows_layout
from ck_moe.hopper import allocate_barriers, allocate_blocks, block_bytes, copy_cells, load_weights, sync_warps
from ck_moe.packed import swap_columns
from ck_moe.primitives import below, start_next_kernel

_LAST_STEPS = gl.constexpr(4)  # The next kernel starts this near the end; sooner, what it prefetches is evicted.
# Every warp holds all of a vector, so that reducing it needs no barrier.
_EACH_WARP = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


class _Stages(NamedTuple):
    weights: Any
    tokens: Any
    scales: Any  # each token's, then as many copies of the weights'
    filled: Any


@gluon.jit
def _scale_sources(operands: Operands, tile: RowTile, W: gl.constexpr, GEMM: gl.constexpr) -> gl.tuple:
    """Addresses for the first panel, the step to the next, and a mask. A block's rows lie under one scale."""
    EIGHTS: gl.constexpr = W.stored_rows // W.scale_rows
    line = gl.arange(0, 2 * GEMM.tile, SCALAR)
    of_weights = line >= GEMM.tile
    first = operands.scales + tile.group.to(gl.int64) * W.groups * EIGHTS + tile.first_output // W.scale_rows + line * 0
    wanted = of_weights
    if operands.a_scales is not None:
        first = gl.where(of_weights, first, operands.a_scales + (tile.start + line).to(gl.int64) * W.panels)
        wanted |= tile.start + line < tile.end
    return first, gl.where(of_weights, EIGHTS, 1), wanted


@gluon.jit
def _request(
    stages: _Stages,
    stage: gl.tensor,
    panel: gl.tensor,
    operands: Operands,
    tile: RowTile,
    W: gl.constexpr,
    GEMM: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = rows_layout(W.panel, stages.tokens.dtype.primitive_bitwidth)
    arrived, k = stages.filled.index(stage), panel * W.panel
    mbarrier.expect(arrived, block_bytes(stages.weights.type))
    load_weights(operands.weight_tiles, tile.group, tile.first_output, k, arrived, stages.weights, stage, W)
    row = tile.start + gl.arange(0, GEMM.tile, gl.SliceLayout(1, LAYOUT))[:, None]
    across = gl.arange(0, W.panel, gl.SliceLayout(0, LAYOUT))[None, :]
    inside = (row < tile.end) & below(k + across, GEMM.input_width, W.panel)
    source = operands.a + row.to(gl.int64) * GEMM.input_width + across
    copy_cells(stages.tokens.index(stage), source + k, inside)
    if W.packed:
        first, step, wanted = _scale_sources(operands, tile, W, GEMM)
        copy_cells(stages.scales.index(stage), first + panel * step, wanted)
    async_copy.mbarrier_arrive(arrived, increment_count=False)


@gluon.jit
def _multiply_tile(operands: Operands, tile: RowTile, W: gl.constexpr, PLAN: gl.constexpr, GEMM: gl.constexpr) -> None:
    TOKENS: gl.constexpr = GEMM.tile
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, W.panel // 4])
    OUTPUTS: gl.constexpr = rows_layout(PLAN.rows, 16)
    source = operands.weight_tiles
    stages = _Stages(
        allocate_blocks(source, PLAN.stages),
        gl.allocate_shared_memory(source.dtype, [PLAN.stages, TOKENS, W.panel], source.layout),
        gl.allocate_shared_memory(gl.float32, [PLAN.stages, 2 * TOKENS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        allocate_barriers(PLAN.stages, 1 + 128),
    )
    hopper.fence_async_shared()
    sync_warps()
    for panel in range(min(PLAN.stages, W.panels)):
        _request(stages, panel, panel, operands, tile, W, GEMM)
    row = live_rows(tile, gl.arange(0, TOKENS, gl.SliceLayout(1, OUTPUTS))[:, None])

    total = gl.zeros((PLAN.rows, TOKENS), gl.float32, MMA)
    stage, phase = 0, 0
    for panel in range(W.panels):
        mbarrier.wait(stages.filled.index(stage), phase)
        hopper.fence_async_shared()  # cp.async writes are not ordered with wgmma's reads
        weights, tokens = stages.weights.index(stage), stages.tokens.index(stage).permute((1, 0))
        if W.packed:
            partial = gl.zeros(total.shape, gl.int32 if source.dtype.is_int() else gl.float32, MMA)
            running = hopper.warpgroup_mma(weights, tokens, partial, use_acc=False, is_async=True)
            factor = stages.scales.index(stage).slice(TOKENS, TOKENS).load(gl.SliceLayout(0, MMA))
            if operands.a_scales is not None:
                factor *= stages.scales.index(stage).slice(0, TOKENS).load(gl.SliceLayout(0, MMA))
            total += hopper.warpgroup_mma_wait(0, (running,)).to(gl.float32) * factor[None, :]
        else:
            total = hopper.warpgroup_mma(weights, tokens, total)
        sync_warps()  # all four are done with the stage
        # Triton 3.6 cannot compile a copy under a condition that is always false, but drops it for a constant one.
        if PLAN.stages < W.panels and panel + PLAN.stages < W.panels:
            _request(stages, stage, panel + PLAN.stages, operands, tile, W, GEMM)
        if panel == max(0, W.panels - _LAST_STEPS):
            start_next_kernel()
        stage, phase = advance(stage, phase, PLAN.stages)
    for i in gl.static_range(PLAN.stages):
        mbarrier.invalidate(stages.filled.index(i))
    sync_warps()

    column = tile.first_output + gl.arange(0, PLAN.rows, gl.SliceLayout(0, OUTPUTS))[None, :]
    product = gl.convert_layout(swap_columns(total.permute(1, 0)), OUTPUTS)
    store_tile(operands, product, tile.group, row, column, PLAN, GEMM)
    sync_warps()  # the next tile's ring may lie over what the conversion used


@gluon.jit(do_not_specialize=["groups", "rows", "splits"])
def thin_kernel(
    a: gl.tensor,
    a_scales: gl.tensor,
    weights: gl.tensor,
    scales: gl.tensor,
    out: gl.tensor,
    extras: Extras,
    weight_tiles: tma.tensor_descriptor,
    counts: gl.tensor,
    ids: gl.tensor,
    groups: gl.tensor,
    rows: gl.tensor,
    splits: gl.tensor,
    W: gl.constexpr,
    PLAN: gl.constexpr,
    GEMM: gl.constexpr,
    ALIGNMENT: gl.constexpr,
) -> None:
    operands = Operands(a, a_scales, weights, scales, out, extras, weight_tiles)
    grouping = Grouping(counts, ids, groups, rows, splits)
    walk_tiles(_multiply_tile, operands, grouping, gl.arange(0, ALIGNMENT, _EACH_WARP), W, PLAN, GEMM)
