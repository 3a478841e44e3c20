"""The order in which a persistent grid visits the (token tile, weight block) pairs of a grouped GEMM."""

import triton
import triton.language as tl


@triton.constexpr_function
def weight_blocks(stored_rows: int, block_rows: int) -> int:
    return (stored_rows + block_rows - 1) // block_rows


@triton.jit
def load_work(
    tiles: tl.tensor, live_tiles: tl.tensor, work: tl.tensor, W: tl.constexpr, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Expert, first sorted slot, slot count and weight block. Past the last piece of work the count is 0.

    Neighbours in time share a band of token tiles and few weight blocks, so that both stay in L2.
    """
    BLOCKS: tl.constexpr = weight_blocks(W.stored_rows, PLAN.rows)
    if PLAN.band == 1:
        tile, block = work // BLOCKS, work % BLOCKS
    else:
        first, step = work // (PLAN.band * BLOCKS) * PLAN.band, work % (PLAN.band * BLOCKS)
        height = tl.maximum(tl.minimum(live_tiles - first, PLAN.band), 1)
        tile, block = first + step % height, step // height
    entry, real = tiles + tile * 3, work < live_tiles * BLOCKS
    return tl.load(entry, real, 0), tl.load(entry + 1, real, 0), tl.load(entry + 2, real, 0), block
