"""The portable GEMM core. Weights go on the MMA's rows and tokens on its columns, so that 16 tokens fill a
tensor-core instruction and a format can decode its weights in registers.

`matrices` is the tuple of all experts' values, scales and smoothing.
"""

import triton
import triton.language as tl

from ck_moe.layout import expert_matrix
from ck_moe.packed import decode_tile, load_codes, load_scales, packed_row
from ck_moe.primitives import below, dot, narrow, settle, widen
from ck_moe.quantize import smooth
from ck_moe.strips import load_strips


@triton.jit
def weight_rows(first: tl.tensor, W: tl.constexpr, OUTPUTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Row and half for each line of the operand. Gate and up alternate in eights: one thread then holds both."""
    line = tl.arange(0, OUTPUTS * W.halves)
    if W.gated:
        row, half = line // 16 * 8 + line % 8, line // 8 % 2
    else:
        row, half = line, line * 0
    return first + row, half


@triton.jit
def gate_and_up(product: tl.tensor, W: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Undo `weight_rows`: each is [outputs, tokens]. Without a gate both are the product."""
    if W.gated:
        OUTPUTS: tl.constexpr = product.shape[0] // 2
        TOKENS: tl.constexpr = product.shape[1]
        pairs = tl.permute(tl.reshape(product, (OUTPUTS // 8, 2, 8, TOKENS)), (0, 2, 3, 1))
        gate, up = tl.split(tl.reshape(pairs, (OUTPUTS, TOKENS, 2)))
    else:
        gate, up = product, product
    return gate, up


@triton.jit
def multiply(
    product: tl.tensor,
    matrices: tl.tuple,
    expert: tl.tensor,
    lines: tl.tuple,
    tokens: tl.tensor,
    k: tl.tensor,
    W: tl.constexpr,
) -> tl.tensor:
    """Add the weights' `lines`, from depth k on, times `tokens` [depth, tokens]."""
    BLOCK_K: tl.constexpr = tokens.shape[0]
    matrix = expert_matrix(matrices[0], expert, W)
    if W.packed:
        line = packed_row(lines[0], lines[1], W)
        scales = load_scales(matrices[1], expert, line, k, W, BLOCK_K)
        if tokens.dtype.primitive_bitwidth == 8:
            tile = load_codes(matrix.to(tl.pointer_type(tokens.dtype)), line, k, W, BLOCK_K)
        else:
            planes: tl.tuple = ()
            for plane in tl.static_range(W.planes):
                if W.in_strips:
                    words = load_strips(matrix, line, k, W, BLOCK_K, plane)
                else:
                    words = load_codes(matrix, line, k, W, BLOCK_K, plane)
                planes += (words.reshape(scales.shape[0], scales.shape[1], words.shape[1] // scales.shape[1]),)
            tile = decode_tile(planes, scales[:, :, None], W)
        if W.bits == 8:
            product += dot(tile, tokens, None).to(tl.float32) * scales
        else:
            product = settle(dot(tile, tokens, product))
    else:
        product = dot(W.load_tile(matrix, lines[0], lines[1], k, W, BLOCK_K), tokens, product)
        if W.decodes:
            product = settle(product)
    return product


@triton.jit
def accumulate(
    product: tl.tensor,
    matrices: tl.tuple,
    expert: tl.tensor,
    lines: tl.tuple,
    inputs: tl.tuple,
    k: tl.tensor,
    W: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Add one step along the depth. `inputs` holds a matrix, its scales if quantized, and each token's row and mask."""
    row, live = inputs[2][None, :], inputs[3][None, :]
    across = tl.arange(0, BLOCK_K)[:, None]
    tokens = tl.load(inputs[0] + row * WIDTH + across + k, live & below(k + across, WIDTH, BLOCK_K), 0.0)
    if inputs[1] is not None:
        scale = tl.load(inputs[1] + row * W.panels + k // W.panel, live, 0.0)
        product += multiply(tl.zeros_like(product), matrices, expert, lines, tokens, k, W) * scale
    else:
        if matrices[2] is not None:
            tokens = narrow(smooth(widen(tokens), matrices[2], expert, k + across, W.depth), tokens.dtype)
        product = multiply(product, matrices, expert, lines, tokens, k, W)
    return product
