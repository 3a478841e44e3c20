"""The contiguous and masked flatmm in plain Triton. Each block finds its own rows, so a call is one launch."""

import triton
import triton.language as tl

from ck_moe.epilogues import store_results
from ck_moe.flat_epilogue import Extras, finish_flat
from ck_moe.layout import expert_matrix, prefetch_rows, swap_digits
from ck_moe.primitives import below, start_next_kernel, wait_for_inputs
from ck_moe.streaming import accumulate
from ck_moe.tile_table import load_counts, load_ids
from ck_moe.tile_walk import weight_blocks


@triton.jit
def _multiply_tile(
    operands: tl.tuple,
    extras: Extras,
    group: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    W: tl.constexpr,
    PLAN: tl.constexpr,
    GEMM: tl.constexpr,
) -> None:
    N: tl.constexpr = GEMM.output_width
    STEP: tl.constexpr = W.panel if W.packed else PLAN.depth  # 8-bit products are scaled panel by panel
    outputs = tl.program_id(0) % weight_blocks(W.stored_rows, PLAN.rows) * PLAN.rows + tl.arange(0, PLAN.rows)
    lines = swap_digits(outputs) if W.packed else outputs, outputs * 0
    inputs, matrices = (operands[0], operands[1], row.to(tl.int64), live), (operands[2], operands[3], None)
    product = tl.zeros((PLAN.rows, row.shape[0]), tl.float32)
    for k in tl.range(0, W.depth, PLAN.depth, num_stages=PLAN.stages):
        for step in tl.static_range(0, PLAN.depth, STEP):
            product = accumulate(product, matrices, group, lines, inputs, k + step, W, GEMM.input_width, STEP)
    target, column = tl.where(live, row, -1)[None, :], outputs[:, None]
    inside = below(column, N, PLAN.rows)
    result = finish_flat(product, extras, group, target, column, inside, N)
    store_results(operands[4] + target.to(tl.int64) * N + column, result, live[None, :] & inside, False)


@triton.jit
def _multiply_rows(
    operands: tl.tuple,
    extras: Extras,
    ids: tl.tensor,
    group: tl.tensor,
    span: tl.tuple,
    W: tl.constexpr,
    PLAN: tl.constexpr,
    GEMM: tl.constexpr,
) -> None:
    """`span` is a range of tiles' first rows. With `ids`, only the rows of this group count."""
    first, end, stride = span
    for start in tl.range(first, end, stride, num_stages=1):
        count = tl.minimum(end - start, GEMM.tile)
        for halvings in tl.static_range(PLAN.widths):
            most, least = GEMM.tile >> halvings, GEMM.tile >> halvings + 1 if halvings < PLAN.widths - 1 else 0
            if (least < count) & (count <= most):
                row = start + tl.arange(0, GEMM.tile >> halvings)
                live = row < end
                if ids is not None:
                    live = tl.load(ids + row, live, -1) == group
                _multiply_tile(operands, extras, group, row, live, W, PLAN, GEMM)


@triton.jit(do_not_specialize=["groups", "rows", "splits"])
def portable_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    multiply: tl.tensor,
    add: tl.tensor,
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
    """`splits` blocks take turns at the tiles of a group, with `counts`, or of ALIGNMENT rows, with `ids`."""
    BLOCKS: tl.constexpr = weight_blocks(W.stored_rows, PLAN.rows)
    operands, extras = (a, a_scales, weights, scales, out), Extras(row_scales, column_scales, bias, multiply, add)
    owner, skipped = tl.program_id(0) // BLOCKS // splits, tl.program_id(0) // BLOCKS % splits * GEMM.tile
    if PLAN.prefetch > 0:  # The kernel before may still change what is read here, so it is only a guess.
        if ids is None:
            guess = tl.where(load_counts(counts, owner, groups, rows) > 0, owner, -1)
        else:
            guess = tl.load(ids + owner * ALIGNMENT, volatile=True)
        wanted, row = (guess >= 0) & (guess < groups) & (skipped == 0), tl.program_id(0) % BLOCKS * PLAN.rows
        prefetch_rows(expert_matrix(weights, guess, W), row, wanted, W, PLAN.rows, PLAN.prefetch)
    wait_for_inputs()
    start_next_kernel()
    if ids is None:
        span = owner * rows + skipped, owner * rows + load_counts(counts, owner, groups, rows), splits * GEMM.tile
        _multiply_rows(operands, extras, None, owner, span, W, PLAN, GEMM)
    else:
        first, line = owner * ALIGNMENT, tl.arange(0, ALIGNMENT)
        keys = load_ids(ids, first + line, first + line < rows, groups) * ALIGNMENT + line
        last = tl.max(keys)  # one reduction finds a group and its last row
        while last >= 0:
            span = first + skipped, first + last % ALIGNMENT + 1, splits * GEMM.tile
            _multiply_rows(operands, extras, ids, last // ALIGNMENT, span, W, PLAN, GEMM)
            last = tl.max(tl.where(keys < last - last % ALIGNMENT, keys, -1))
