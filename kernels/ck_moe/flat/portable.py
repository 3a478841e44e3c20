"""The contiguous and masked flatmm in plain Triton."""

import triton
import triton.language as tl

from ck_moe.flat.epilogue import Extras
from ck_moe.flat.walk import Grouping, Operands, RowTile, live_rows, store_tile, walk_tiles
from ck_moe.layout import swap_digits
from ck_moe.primitives import start_next_kernel
from ck_moe.streaming import accumulate


@triton.jit
def _multiply_tile(operands: Operands, tile: RowTile, W: tl.constexpr, PLAN: tl.constexpr, GEMM: tl.constexpr) -> None:
    row, outputs = live_rows(tile, tl.arange(0, GEMM.tile)), tile.first_output + tl.arange(0, PLAN.rows)
    lines = swap_digits(outputs) if W.packed else outputs, outputs * 0
    inputs = operands.a, operands.a_scales, row.to(tl.int64), row >= 0
    matrices = operands.weights, operands.scales, None
    product = tl.zeros((PLAN.rows, GEMM.tile), tl.float32)
    for k in tl.range(0, W.depth, PLAN.depth, num_stages=PLAN.stages):
        product = accumulate(product, matrices, tile.group, lines, inputs, k, W, GEMM.input_width, PLAN.depth)
    start_next_kernel()
    store_tile(operands, product, tile.group, row[None, :], outputs[:, None], PLAN, GEMM)


@triton.jit(do_not_specialize=["groups", "rows", "splits"])
def portable_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    extras: Extras,
    counts: tl.tensor,
    ids: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    W: tl.constexpr,
    PLAN: tl.constexpr,
    GEMM: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    operands = Operands(a, a_scales, weights, scales, out, extras, None)
    grouping = Grouping(counts, ids, groups, rows, splits)
    walk_tiles(_multiply_tile, operands, grouping, tl.arange(0, ALIGNMENT), W, PLAN, GEMM)
