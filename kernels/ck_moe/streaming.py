"""The portable GEMM core. Weights go on the MMA's rows and tokens on its columns, so that 16 tokens fill a
tensor-core instruction and a format can decode its weights in registers."""

import triton
import triton.language as tl

from ck_moe.primitives import below, dot, settle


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
def split_halves(product: tl.tensor, W: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Undo `weight_rows`: gate and up, [outputs, tokens]. Without a gate both are the product."""
    if W.gated:
        OUTPUTS: tl.constexpr = product.shape[0] // 2
        TOKENS: tl.constexpr = product.shape[1]
        pairs = tl.permute(tl.reshape(product, (OUTPUTS // 8, 2, 8, TOKENS)), (0, 2, 3, 1))
        gate, up = tl.split(tl.reshape(pairs, (OUTPUTS, TOKENS, 2)))
    else:
        gate, up = product, product
    return gate, up


@triton.jit
def accumulate(
    product: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    half: tl.tensor,
    inputs: tl.tensor,
    live: tl.tensor,
    k: tl.tensor,
    W: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Add one step along the depth. `inputs` points at each token's row."""
    across = tl.arange(0, BLOCK_K)[:, None]
    tokens = tl.load(inputs[None, :] + across + k, live[None, :] & below(k + across, W.depth, BLOCK_K), 0.0)
    product = dot(W.load_tile(matrix, rows, half, k, W, BLOCK_K), tokens, product)
    return settle(product) if W.decodes else product
