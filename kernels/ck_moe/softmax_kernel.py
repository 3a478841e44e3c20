"""The device side of softmax. A row's `summary` is its peak, and its total of exp(x - peak). Both leave NaN out.

A block holds its first tile in registers. Any other tiles it reads twice: backwards for the summary, then forwards for
the output, so that the second sweep begins with what L2 saw last.
"""

import triton
import triton.language as tl

from ck_moe.primitives import start_next_kernel, wait_for_inputs
from ck_moe.softmax_tiles import column_limits, load_tile, own_rows, own_span, ragged_ends, row_starts, store_tile


@triton.jit
def _exp_below(values: tl.tensor, peak: tl.tensor) -> tl.tensor:
    # Subtracting first costs an instruction, but keeps large logits exact.
    return tl.exp2((values - peak) * 1.4426950408889634)


@triton.jit
def _at_least(values: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """NaN gives `floor` too."""
    return tl.where(values > floor, values, floor)


@triton.jit
def _empty_summary(SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.full(SHAPE, -float("inf"), tl.float32), tl.zeros(SHAPE, tl.float32)


@triton.jit
def _absorb(summary: tl.tuple, peaks: tl.tensor, totals: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Add in the summaries along axis 1. An element is a summary too, with a total of 1."""
    old_peak, old_total = summary
    peak = _at_least(tl.max(peaks, 1, keep_dims=True), old_peak)
    added = tl.sum(_at_least(totals * _exp_below(peaks, peak), 0.0), 1, keep_dims=True)
    return peak, _at_least(old_total * _exp_below(old_peak, peak), 0.0) + added


@triton.jit
def _summarize(
    x: tl.tuple, first: tl.tensor, stop: tl.tensor, limit: tl.tensor, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each thread keeps summaries of its own until the end, so that the loop has no barrier."""
    LANES: tl.constexpr = T.step // T.depth
    peaks, totals = _empty_summary((T.rows, 1, LANES))
    steps = tl.cdiv(stop - first, T.step)
    for done in range(steps):
        column = first + (steps - 1 - done) * T.step + tl.arange(0, T.step)[None, :]
        values = load_tile(x, column, limit, T, T.first_policy)
        peaks, totals = _absorb((peaks, totals), values.reshape(T.rows, T.depth, LANES), 1.0)
    return _absorb(_empty_summary((T.rows, 1)), peaks.reshape(T.rows, LANES), totals.reshape(T.rows, LANES))


@triton.jit
def _merge_spans(summaries: tl.tensor, row: tl.tensor, live: tl.tensor, T: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    spans = tl.num_programs(1)
    peak, total = _empty_summary((T.rows, 1))
    for first in range(0, spans, T.merged_spans):
        span = first + tl.arange(0, T.merged_spans)[None, :]
        pairs = summaries + ((row.to(tl.int64) * spans + span) * 2)[:, :, None] + tl.arange(0, 2)[None, None, :]
        peaks, totals = tl.load(pairs, (live & (span < spans))[:, :, None], -float("inf")).split()
        peak, total = _absorb((peak, total), peaks, totals)
    return peak, total


@triton.jit(do_not_specialize=["rows", "length"])
def summarize_spans_kernel(
    x: tl.tensor,
    kept_sizes: tl.tuple,
    x_kept: tl.tuple,
    reduced_sizes: tl.tuple,
    x_reduced: tl.tuple,
    rows: tl.tensor,
    length: tl.tensor,
    span: tl.tensor,
    summaries: tl.tensor,
    T: tl.constexpr,
) -> None:
    """Writes `summaries` [rows, spans, 2], for rows that several blocks share."""
    if T.early:
        start_next_kernel()
    wait_for_inputs()
    if not T.early:
        start_next_kernel()
    row, live = own_rows(rows, T)
    first, stop = own_span(length, span, T)
    x_starts, head = row_starts(x, row, kept_sizes, x_kept, T)
    source = x_starts, reduced_sizes, x_reduced
    if T.ragged:
        end_column, end_limit = ragged_ends(live, length, head, T)
        ends = load_tile(source, end_column, end_limit, T, "")
    summary = _summarize(source, first, stop, column_limits(live, stop, length, head, T), T)
    if T.ragged:
        summary = _absorb(summary, ends, 1.0)
    pair = summaries + (row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * 2
    tl.store(pair, summary[0], live)
    tl.store(pair + 1, summary[1], live)


@triton.jit(do_not_specialize=["rows", "length"])
def softmax_kernel(
    x: tl.tensor,
    kept_sizes: tl.tuple,
    x_kept: tl.tuple,
    reduced_sizes: tl.tuple,
    x_reduced: tl.tuple,
    rows: tl.tensor,
    length: tl.tensor,
    span: tl.tensor,
    summaries: tl.tensor,
    T: tl.constexpr,
    out: tl.tensor,
    out_kept: tl.tuple,
    out_reduced: tl.tuple,
    alpha: tl.tensor,
    beta: tl.tensor,
) -> None:
    if T.early:
        start_next_kernel()
    wait_for_inputs()
    if not T.early:
        start_next_kernel()
    row, live = own_rows(rows, T)
    first, stop = own_span(length, span, T)
    x_starts, head = row_starts(x, row, kept_sizes, x_kept, T)
    source = x_starts, reduced_sizes, x_reduced
    target = row_starts(out, row, kept_sizes, out_kept, T)[0], reduced_sizes, out_reduced
    limit = column_limits(live, stop, length, head, T)
    if T.ragged:
        end_column, end_limit = ragged_ends(live, length, head, T)
        ends = load_tile(source, end_column, end_limit, T, "")

    summary = _empty_summary((T.rows, 1))
    if T.sweeps and summaries is None:
        summary = _summarize(source, first + T.held, stop, limit, T)
    held_column = first + tl.arange(0, T.held)[None, :]
    held = load_tile(source, held_column, limit, T, T.last_policy)
    if summaries is None:
        if T.ragged:
            summary = _absorb(summary, ends, 1.0)
        summary = _absorb(summary, held, 1.0)  # last, so that its exponentials serve the output too
    else:
        summary = _merge_spans(summaries, row, live, T)

    peak, scale = summary[0], alpha / summary[1]
    store_tile(target, held_column, limit, _exp_below(held, peak) * scale, beta, T)
    if T.sweeps:
        for start in range(first + T.held, stop, T.step):
            column = start + tl.arange(0, T.step)[None, :]
            values = load_tile(source, column, limit, T, T.last_policy)
            store_tile(target, column, limit, _exp_below(values, peak) * scale, beta, T)
    if T.ragged:
        tl.debug_barrier()  # several warps read each of these, and out may be x
        store_tile(target, end_column, end_limit, _exp_below(ends, peak) * scale, beta, T)
