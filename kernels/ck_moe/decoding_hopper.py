"""One step of a GEMM on quantized weights and 16-bit activations, in Gluon: from shared memory, through the format's
`decode`, to the tensor cores. Weights go on the MMA's rows.

Many tokens take wgmma, and a product [rows, tokens]. Few take mma.sync, and a product [chunks, rows, tokens] that is
summed at the end: warps can then split the depth, and none waits for another.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ck_moe.fragments import scales_layout, strips_layout, tokens_layout, words_layout
from ck_moe.hopper import block_at
from ck_moe.packed import decode_tile


@gluon.constexpr_function
def _sync_layout(rows: int, warps: int) -> Any:
    row_warps = min(warps, rows // 16)
    return gl.NVMMADistributedLayout([2, 0], [warps // row_warps, row_warps, 1], [1, 16, 8])


@gluon.jit
def sync_product(
    ROWS: gl.constexpr, DEPTH: gl.constexpr, TOKENS: gl.constexpr, WARPS: gl.constexpr, W: gl.constexpr
) -> gl.tensor:
    """Zeros. With 8-bit weights a chunk must lie under one scale."""
    CHUNK: gl.constexpr = min(128, W.group) if W.bits == 8 else 128
    CHUNKS: gl.constexpr = max(1, DEPTH // CHUNK, 16 * WARPS // ROWS)
    return gl.zeros((CHUNKS, ROWS, TOKENS), gl.float32, _sync_layout(ROWS, WARPS))


@gluon.jit
def _scaled(partial: gl.tensor, scales: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    """Times scales [1, groups, rows or eights of them]."""
    GROUPS: gl.constexpr = scales.shape[1]
    BLOCKS: gl.constexpr = scales.shape[2]
    TOKENS: gl.constexpr = partial.shape[len(partial.shape) - 1]
    blocks = partial.reshape(GROUPS, partial.numel // (GROUPS * ROWS * TOKENS), BLOCKS, ROWS // BLOCKS * TOKENS)
    LAYOUT: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(3, blocks.type.layout))
    factors = gl.convert_layout(scales.reshape(GROUPS, BLOCKS), LAYOUT, assert_trivial=True)
    scaled = (blocks * factors[:, None, :][:, :, :, None]).reshape(partial.shape)
    return gl.convert_layout(scaled, partial.type.layout, assert_trivial=True)


@gluon.jit
def _piece(words: gl.tensor, INDEX: gl.constexpr, PIECES: gl.constexpr) -> gl.tensor:
    """One of 1, 2 or 4 along the depth. Registers cannot be indexed, so keep one half, and again."""
    for level in gl.static_range(PIECES // 2):
        halves = words.reshape(words.shape[0], 2, words.numel // (2 * words.shape[0])).permute(0, 2, 1)
        words = gl.split(halves)[2 * INDEX // (PIECES >> level) % 2]
    return words


@gluon.jit
def multiply_decoded(
    product: gl.tensor,
    word_blocks: gl.shared_memory_descriptor,
    scale_blocks: gl.shared_memory_descriptor,
    index: gl.tensor,
    token_block: gl.shared_memory_descriptor,
    W: gl.constexpr,
    PIECES: gl.constexpr = 1,
) -> gl.tensor:
    """Add the weights at `index` times `token_block` [tokens, depth]."""
    MMA: gl.constexpr = product.type.layout
    SYNC: gl.constexpr = len(product.shape) == 3
    CHUNKS: gl.constexpr = product.shape[0] if SYNC else 1
    ROWS: gl.constexpr = product.shape[1 if SYNC else 0]
    TOKENS: gl.constexpr = token_block.shape[0]
    DEPTH: gl.constexpr = token_block.shape[1]
    PANELS: gl.constexpr = word_blocks.shape[2]
    GROUPS: gl.constexpr = scale_blocks.shape[2]
    WORDS: gl.constexpr = DEPTH * W.plane_bits // 32
    SCALED: gl.constexpr = W.bits != 8  # as they decode
    planes: gl.tuple = ()
    for plane in gl.static_range(W.planes):
        block = word_blocks.index(index * W.planes + plane)
        if W.in_strips:
            words = block.load(strips_layout(MMA, ROWS, DEPTH, CHUNKS, block.type.shape))
            words = words.reshape(ROWS // 8, WORDS, 8).permute(0, 2, 1)
        else:
            words = block.load(words_layout(MMA, ROWS, DEPTH, CHUNKS, block.type.shape, W.plane_bits))
            words = words.reshape(PANELS, ROWS, WORDS // PANELS).permute(1, 0, 2)
        planes += (words.reshape(ROWS, GROUPS, WORDS // GROUPS),)
    scale_block = block_at(scale_blocks, index)
    scales = scale_block.load(scales_layout(MMA, ROWS, DEPTH, CHUNKS, scale_block.type.shape))
    by_row = None
    if SCALED:
        by_row = scales.reshape(GROUPS, ROWS).permute(1, 0)
        by_row = gl.convert_layout(by_row, gl.SliceLayout(2, planes[0].type.layout), assert_trivial=True)[:, :, None]

    start = product if SCALED else gl.zeros(product.shape, gl.float32, MMA)
    if SYNC:
        tile = decode_tile(planes, by_row, W).reshape(ROWS, CHUNKS, DEPTH // CHUNKS).permute(1, 0, 2)
        tile = gl.convert_layout(tile, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
        tokens = token_block.load(tokens_layout(MMA, CHUNKS, token_block.type.shape))
        tokens = tokens.reshape(TOKENS, CHUNKS, DEPTH // CHUNKS).permute(1, 2, 0)
        tokens = gl.convert_layout(tokens, gl.DotOperandLayout(1, MMA, 2), assert_trivial=True)
        result = hopper.mma_v2(tile, tokens, start)
    else:
        running = hopper.warpgroup_mma_init(start)
        for piece in gl.static_range(PIECES):  # Each is decoded under the MMA of the one before.
            words_here: gl.tuple = ()
            for plane in gl.static_range(W.planes):
                words_here += (_piece(planes[plane], piece, PIECES),)
            scales_here = _piece(gl.broadcast(by_row, planes[0])[0], piece, PIECES) if SCALED else None
            tile = decode_tile(words_here, scales_here, W)
            tile = gl.convert_layout(tile, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
            tokens = token_block.slice(piece * DEPTH // PIECES, DEPTH // PIECES, 1).permute((1, 0))
            running = hopper.warpgroup_mma(tile, tokens, running, use_acc=SCALED or piece > 0, is_async=True)
        # Nothing stays in flight: ptxas would reuse the operand's registers too early.
        result = hopper.warpgroup_mma_wait(0, (running,))
    return result if SCALED else product + _scaled(result, scales, ROWS)
