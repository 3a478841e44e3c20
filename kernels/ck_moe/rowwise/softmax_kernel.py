"""The device side of softmax. A row's `summary` is its peak, and its total of exp(x - peak). Both leave NaN out.

A block holds its first tile in registers. Any other tiles it reads twice: backwards for the summary, then forwards for
the output, so that the second sweep begins with what L2 saw last.
"""

import triton
import triton.language as tl

from ck_moe.primitives import start_next_kernel, wait_for_inputs
from ck_moe.rowwise.softmax_tiles import (
    column_limits,
    load_tile,
    own_rows,
    own_span,
    ragged_ends,
    row_starts,
    store_tile,
)


@triton.jit
def _exp_below(values: tl.tensor, peak: tl.tensor) -> tl.tensor:
    # Subtracting first costs an instruction, but keeps large logits exact.
    return tl.exp2((values - peak) * 1.4426950408889634)


@triton.jit
def _at_least(values: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """NaN gives `floor` too."""
    return tl.where(values > floor, values, floor)


@triton.jit
def _unbound(single: tl.tensor) -> tl.tensor:
    """The same [1, 1], by way of a scalar. Otherwise Triton gives the tiles on both sides one layout, and spills."""
    return tl.full((1, 1), tl.sum(tl.sum(single, 1), 0), tl.float32)


@triton.jit
def _absorb(summary: tl.tuple, peaks: tl.tensor, totals: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Add the summaries along axis 1 to one that may be None. An element is a summary too, with a total of 1."""
    peak = _at_least(tl.max(peaks, 1, keep_dims=True), -float("inf") if summary is None else summary[0])
    total = tl.sum(_at_least(totals * _exp_below(peaks, peak), 0.0), 1, keep_dims=True)
    if summary is not None:
        total += _at_least(summary[1] * _exp_below(summary[0], peak), 0.0)
    return peak, total


@triton.jit
def _summarize(
    x: tl.tuple, first: tl.tensor, stop: tl.tensor, limit: tl.tensor, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each thread keeps summaries of its own until the end, so that the loop has no barrier."""
    LANES: tl.constexpr = T.step // T.depth
    peaks, totals = tl.full((T.rows, 1, LANES), -float("inf"), tl.float32), tl.zeros((T.rows, 1, LANES), tl.float32)
    steps = tl.cdiv(stop - first, T.step)
    for done in range(steps):
        column = first + (steps - 1 - done) * T.step + tl.arange(0, T.step)[None, :]
        values = load_tile(x, column, limit, T, AGAIN=True)
        peaks, totals = _absorb((peaks, totals), values.reshape(T.rows, T.depth, LANES), 1.0)
    return _absorb(None, peaks.reshape(T.rows, LANES), totals.reshape(T.rows, LANES))


@triton.jit
def _store_summary(summaries: tl.tensor, row: tl.tensor, live: tl.tensor, summary: tl.tuple) -> None:
    """`summaries` is [rows, spans, 2], and the grid's second axis counts the spans."""
    pair = summaries + (row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * 2
    tl.store(pair, summary[0], live)
    tl.store(pair + 1, summary[1], live)


@triton.jit
def _merge_summaries(
    summaries: tl.tensor, row: tl.tensor, live: tl.tensor, spans: tl.tensor, MOST_SPANS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    span = tl.arange(0, MOST_SPANS)[None, :]
    pairs, real = summaries + (row.to(tl.int64) * spans + span) * 2, live & (span < spans)
    return _absorb(None, tl.load(pairs, real, -float("inf")), tl.load(pairs + 1, real, 0.0))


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
    """The first launch for rows that several blocks share."""
    wait_for_inputs()
    start_next_kernel()
    row, live = own_rows(rows, T)
    first, stop = own_span(length, span, T)
    x_starts, head = row_starts(x, row, kept_sizes, x_kept, T)
    limit = column_limits(live, stop, head, T)
    _store_summary(summaries, row, live, _summarize((x_starts, reduced_sizes, x_reduced), first, stop, limit, T))


@triton.jit(do_not_specialize=["rows", "spans"])
def merge_spans_kernel(
    summaries: tl.tensor,
    rows: tl.tensor,
    spans: tl.tensor,
    merged: tl.tensor,
    ROWS: tl.constexpr,
    MOST_SPANS: tl.constexpr,
) -> None:
    """Leaves one summary for each row, where there are too many for every block to merge them itself."""
    wait_for_inputs()
    start_next_kernel()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    _store_summary(merged, row, row < rows, _merge_summaries(summaries, row, row < rows, spans, MOST_SPANS))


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
    wait_for_inputs()
    start_next_kernel()
    row, live = own_rows(rows, T)
    first, stop = own_span(length, span, T)
    x_starts, head = row_starts(x, row, kept_sizes, x_kept, T)
    source = x_starts, reduced_sizes, x_reduced
    target = row_starts(out, row, kept_sizes, out_kept, T)[0], reduced_sizes, out_reduced
    limit = column_limits(live, stop, head, T)
    if T.ragged:
        end_column, end_limit = ragged_ends(length, head, T)
        ends = load_tile(source, end_column, end_limit, T)

    summary = None
    if T.sweeps and summaries is None:
        summary = _summarize(source, first + T.held, stop, limit, T)
    held_column = first + tl.arange(0, T.held)[None, :]
    held = load_tile(source, held_column, limit, T)
    if summaries is None:
        if T.ragged:
            end_peak, end_total = _absorb(None, ends, 1.0)
            summary = _absorb(summary, _unbound(end_peak), _unbound(end_total))
        summary = _absorb(summary, held, 1.0)  # last, so that its exponentials serve the output too
    else:
        summary = _merge_summaries(
            summaries, row, live, tl.num_programs(1) if T.merged_spans > 1 else 1, T.merged_spans
        )

    peak, scale = summary[0], alpha / summary[1]
    store_tile(target, held_column, limit, _exp_below(held, peak) * scale, beta, T)
    if T.sweeps:
        for start in range(first + T.held, stop, T.step):
            column = start + tl.arange(0, T.step)[None, :]
            values = load_tile(source, column, limit, T)
            store_tile(target, column, limit, _exp_below(values, peak) * scale, beta, T)
    if T.ragged:
        tl.debug_barrier()  # several warps read each of these, and out may be x
        store_tile(target, end_column, end_limit, _exp_below(ends, _unbound(peak)) * _unbound(scale), beta, T)
