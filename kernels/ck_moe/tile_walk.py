"""The order in which a persistent grid visits the (token tile, weight block) pairs of a grouped GEMM."""

import triton
import triton.language as tl


@triton.constexpr_function
def weight_blocks(stored_rows: int, block_rows: int) -> int:
    return (stored_rows + block_rows - 1) // block_rows


@triton.jit
def band_order(work: tl.tensor, rows: tl.tensor, columns: tl.tensor, BAND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A place in a grid of tiles. Neighbours in time share BAND rows and few columns, so that both stay in L2."""
    if BAND == 1:
        row, column = work // columns, work % columns
    else:
        first, step = work // (BAND * columns) * BAND, work % (BAND * columns)
        height = tl.maximum(tl.minimum(rows - first, BAND), 1)
        row, column = first + step % height, step // height
    return row, column


@triton.jit
def load_work(
    tiles: tl.tensor, live_tiles: tl.tensor, work: tl.tensor, W: tl.constexpr, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Expert, first sorted slot, slot count and weight block. Past the last piece of work the count is 0."""
    BLOCKS: tl.constexpr = weight_blocks(W.stored_rows, PLAN.rows)
    tile, block = band_order(work, live_tiles, BLOCKS, PLAN.band)
    entry, real = tiles + tile * 3, work < live_tiles * BLOCKS
    return tl.load(entry, real, 0), tl.load(entry + 1, real, 0), tl.load(entry + 2, real, 0), block
