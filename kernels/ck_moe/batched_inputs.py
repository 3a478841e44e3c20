"""The first launch of the batched experts: it cuts the counts into tiles, and gives live rows the up GEMM's form."""

import torch
import triton
import triton.language as tl

from ck_moe.grouped import Rows
from ck_moe.launch import launch
from ck_moe.packed import PackedLayout, swap_columns
from ck_moe.primitives import below, narrow, start_next_kernel, wait_for_inputs, widen
from ck_moe.quantize import quantize_inputs
from ck_moe.tile_table import TileTable, group_bins, load_counts, write_tiles

SCALED_COLUMNS = 128  # of an input that arrives quantized, unless a scale covers its whole row
_PANELS = 32  # in one step of a block


def tile_and_convert(
    table: TileTable,
    counts: torch.Tensor,
    tile: int,
    x: Rows,
    scale_strides: tuple[int, ...],
    smoothing: torch.Tensor | None,
    out: Rows,
    layout: PackedLayout,
    expected_rows: int,
) -> None:
    """x is [E, rows, H]. If both it and `out` have scales, its codes only take the order of the weights' columns."""
    experts, rows, _ = x.values.shape
    splits = triton.cdiv(expected_rows * layout.panels, _PANELS)
    sizes = experts, rows, tile, splits, *scale_strides
    arguments = counts, *table, *x, smoothing, *out, *sizes, layout, group_bins(experts), _PANELS, SCALED_COLUMNS
    launch(_inputs_kernel, (1 + experts * splits,), counts.device, *arguments)


@triton.jit(
    do_not_specialize=["experts", "rows", "tile", "splits", "expert_stride", "row_stride", "column_stride"],
    do_not_specialize_on_alignment=["x_scales"],
)
def _inputs_kernel(
    counts: tl.tensor,
    tiles: tl.tensor,
    live_tiles: tl.tensor,
    claimed: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    smoothing: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    splits: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    W: tl.constexpr,
    BINS: tl.constexpr,
    PANELS: tl.constexpr,
    SCALED_COLUMNS: tl.constexpr,
) -> None:
    start_next_kernel()
    wait_for_inputs()
    if tl.program_id(0) == 0:
        write_tiles(load_counts(counts, tl.arange(0, BINS), experts, rows), rows, (tiles, live_tiles, claimed), tile)
    else:
        expert = ((tl.program_id(0) - 1) // splits).to(tl.int64)
        pieces = load_counts(counts, expert, experts, rows).to(tl.int64) * W.panels
        for first in range((tl.program_id(0) - 1) % splits * PANELS, pieces, splits * PANELS):
            own = first + tl.arange(0, PANELS)[:, None]
            piece, live = expert * rows * W.panels + own, own < pieces
            if x_scales is None:
                quantize_inputs(x, smoothing, out, scales, piece, piece // W.panels, expert, live, W)
            else:
                across, k = tl.arange(0, W.panel)[None, :], (own % W.panels).to(tl.int32) * W.panel
                place, inside = piece // W.panels * W.depth + k + across, live & below(k + across, W.depth, W.panel)
                shared = expert * expert_stride + own // W.panels * row_stride + k // SCALED_COLUMNS * column_stride
                given, scale = tl.load(x + place, inside, 0.0), tl.load(x_scales + shared, live)
                if scales is None:
                    tl.store(out + place, narrow(widen(given) * scale, out.dtype.element_ty), inside)
                else:
                    tl.store(out + piece * W.panel + across, swap_columns(given), live)
                    tl.store(scales + piece, scale, live)
