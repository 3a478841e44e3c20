"""Smooth-quant as a public op: each column times its factor, then 8 bits with a scale for each row or group."""

import torch
import triton
import triton.language as tl

from ck_moe.launch import FLOATS, dense, dense_or_none, describe, launch
from ck_moe.opaque import opaque
from ck_moe.primitives import start_next_kernel, wait_for_inputs, widen
from ck_moe.quantize import quantize, round_codes, smooth
from ck_moe.routing_kernel import local_expert
from ck_moe.sort import check_ids

GROUP = 128
_SMALLEST_TILE = 2048
_WIDEST_TILE = 16384


def smooth_quant(
    x: torch.Tensor,
    smoothing: torch.Tensor,
    ids: torch.Tensor | None = None,
    *,
    dtype: torch.dtype = torch.int8,
    group: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and fp32 scales whose product is near x [T, H] times `smoothing` [H].

    With ids [T, top_k], smoothing is [E, H] and each slot gets a row: codes are [T, top_k, H], and zero where the id
    names no expert. There is a scale for each row, or with `group=128` for each 128 of its columns.
    """
    _check(x, smoothing, ids)
    if dtype not in (torch.int8, torch.float8_e4m3fn):
        raise ValueError(f"dtype must be int8 or float8_e4m3fn, not {dtype}")
    if group not in (None, GROUP):
        raise ValueError(f"group must be {GROUP} or None, not {group}")
    rows, width = x.shape[:1] if ids is None else ids.shape, x.shape[1]
    codes = x.new_empty((*rows, width), dtype=dtype)
    scales = x.new_empty(rows if group is None else (*rows, (width + GROUP - 1) // GROUP), dtype=torch.float32)
    _smooth_quant(x.detach(), smoothing.detach(), ids, codes, scales)
    return codes, scales


def _check(x: torch.Tensor, smoothing: torch.Tensor, ids: torch.Tensor | None) -> None:
    for name, tensor in (("x", x), ("smoothing", smoothing)):
        if tensor.dtype not in FLOATS:
            raise ValueError(f"{name} must be bfloat16, float16 or float32, not {tensor.dtype}")
    if x.ndim != 2 or not x.shape[1]:
        raise ValueError(f"x must be [tokens, width] with a width of at least 1, not {list(x.shape)}")
    tokens, width = x.shape
    if smoothing.ndim != (1 if ids is None else 2) or smoothing.shape[-1] != width or not smoothing.numel():
        raise ValueError(f"smoothing must be [{width}], or [experts, {width}] with ids, not {list(smoothing.shape)}")
    if ids is not None:
        check_ids(ids, None)
        if ids.shape[0] != tokens:
            raise ValueError(f"ids must have a row for each of x's {tokens} tokens, not {ids.shape[0]}")
    for name, other in (("smoothing", smoothing), ("ids", ids)):
        if other is not None and other.device != x.device:
            raise ValueError(f"{name} is on {other.device}, but x is on {x.device}")


@opaque("codes", "scales")
def _smooth_quant(
    x: torch.Tensor, smoothing: torch.Tensor, ids: torch.Tensor | None, codes: torch.Tensor, scales: torch.Tensor
) -> None:
    describe(x.device).check_fp8("dtype", codes.dtype)
    if not codes.numel():
        return
    width = x.shape[1]
    if scales.ndim == codes.ndim:
        panel, tile = GROUP, min(triton.next_power_of_2(width), GROUP)
    else:
        panel, tile = width, min(triton.next_power_of_2(width), _WIDEST_TILE)
    together = max(1, _SMALLEST_TILE // tile)
    top_k, experts = (1, 1) if ids is None else (ids.shape[1], len(smoothing))
    tensors = dense(x), dense(smoothing), dense_or_none(ids), codes, scales
    sizes = scales.numel(), experts, top_k, width, panel, together, tile
    grid = (triton.cdiv(scales.numel(), together),)
    launch(_smooth_quant_kernel, grid, x.device, *tensors, *sizes, num_warps=max(4, tile // 1024))


@triton.jit
def _smoothed(source: tl.tuple, k: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    x_rows, smoothing, expert = source
    return smooth(widen(tl.load(x_rows + k, (expert >= 0) & (k < WIDTH), 0.0)), smoothing, expert, k, WIDTH)


@triton.jit(do_not_specialize=["panels"])
def _smooth_quant_kernel(
    x: tl.tensor,
    smoothing: tl.tensor,
    ids: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    panels: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    PANEL: tl.constexpr,
    TOGETHER: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A panel is the columns of one row under one scale. A block takes TOGETHER of them, TILE columns at a time."""
    wait_for_inputs()
    start_next_kernel()
    CODE: tl.constexpr = codes.dtype.element_ty
    ROW_PANELS: tl.constexpr = (WIDTH + PANEL - 1) // PANEL
    panel = tl.program_id(0).to(tl.int64) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    row, live = panel // ROW_PANELS, panel < panels
    k = (panel % ROW_PANELS).to(tl.int32) * PANEL + tl.arange(0, TILE)[None, :]
    chosen = tl.where(live, 0, -1) if ids is None else tl.load(ids + row, live, -1)
    source = x + row // TOP_K * WIDTH, smoothing, local_expert(chosen, None, EXPERTS, EXPERTS).to(tl.int64)
    if PANEL <= TILE:
        rounded, scale = quantize(_smoothed(source, k, WIDTH), CODE, TILE)
        tl.store(codes + row * WIDTH + k, rounded, live & (k < WIDTH))
    else:
        largest = tl.zeros((TOGETHER, 1), tl.int32)  # as bits, among which NaN is the largest
        for first in range(0, WIDTH, TILE):
            tile_scale = quantize(_smoothed(source, first + k, WIDTH), CODE, TILE)[1]
            largest = tl.maximum(largest, tile_scale.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        scale = largest.to(tl.float32, bitcast=True)
        for first in range(0, WIDTH, TILE):
            rounded = round_codes(_smoothed(source, first + k, WIDTH) * (1.0 / scale), CODE)
            tl.store(codes + row * WIDTH + first + k, rounded, live & (first + k < WIDTH))
    tl.store(scales + panel, scale, live)
