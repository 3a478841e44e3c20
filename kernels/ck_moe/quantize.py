"""Activations to 8 bits. Each token gets a scale for each panel of the weights that it will meet."""

import triton
import triton.language as tl

from ck_moe.packed import swap_columns
from ck_moe.primitives import INTERPRETED, below, widen


@triton.jit
def smooth(values: tl.tensor, smoothing: tl.tensor, expert: tl.tensor, k: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Smooth-quant's factors, if there are any, on columns k of a GEMM's input."""
    if smoothing is not None:
        values *= widen(tl.load(smoothing + expert * DEPTH + k, (k < DEPTH) & (expert >= 0), 0.0))
    return values


@triton.jit
def round_codes(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To nearest even. Adding a power of two leaves just the wanted bits at the end of the mantissa."""
    if DTYPE.is_int():
        codes = (x + 1.5 * 2**23).to(tl.int32, bitcast=True).to(DTYPE)
    elif INTERPRETED:  # its own conversion rounds wrongly
        bits = x.to(tl.int32, bitcast=True)
        exponent = tl.minimum(tl.maximum(bits >> 23 & 255, 121), 135)
        steps = (tl.abs(x) + (exponent + 20 << 23).to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) & 31
        codes = (steps + (exponent - 121 << 3) | bits >> 24 & 128).to(tl.int8).to(DTYPE, bitcast=True)
    else:
        codes = x.to(DTYPE)
    return codes


@triton.jit
def quantize(values: tl.tensor, DTYPE: tl.constexpr, PANEL: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """fp32 [rows, columns] to codes of that shape and scales [rows, columns // PANEL]."""
    LARGEST: tl.constexpr = 127.0 if DTYPE.is_int() else 448.0
    panels = values.reshape(values.shape[0], values.shape[1] // PANEL, PANEL)
    # Compared as integers, NaN is the largest, and so reaches the scale. The floor of 2**-100 is for rows of zeros.
    peak = tl.maximum(tl.max(panels.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2), 27 << 23)
    scales = peak.to(tl.float32, bitcast=True) * (1.0 / LARGEST)
    return round_codes(panels * (1.0 / scales)[:, :, None], DTYPE).reshape(values.shape), scales


@triton.jit
def quantize_inputs(
    x: tl.tensor,
    smoothing: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    piece: tl.tensor,
    token: tl.tensor,
    expert: tl.tensor,
    live: tl.tensor,
    W: tl.constexpr,
) -> None:
    """`piece` [n, 1] counts the panels of all rows of `codes`. Each is read from x's row `token`."""
    across = tl.arange(0, W.panel)[None, :]
    k = (piece % W.panels).to(tl.int32) * W.panel + across
    values = widen(tl.load(x + token * W.depth + k, live & below(k, W.depth, W.panel), 0.0))
    rounded, scale = quantize(smooth(values, smoothing, expert, k, W.depth), codes.dtype.element_ty, W.panel)
    tl.store(codes + piece * W.panel + across, swap_columns(rounded), live)
    tl.store(scales + piece, scale, live)


@triton.jit
def store_scales(
    out: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    block: tl.tensor,
    across: tl.tensor,
    GEMM: tl.constexpr,
) -> None:
    """The scales of one block of a GEMM's output. `across` counts along their columns."""
    PANELS: tl.constexpr = GEMM.output_width // GEMM.output_panel
    panel = block * scales.shape[1] + across[None, :]
    tl.store(out + row * PANELS + panel, scales, live & below(panel, PANELS, scales.shape[1]))
