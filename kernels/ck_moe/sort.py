"""Group the slots (token * top_k + choice) by expert, on the GPU, and cut each group into token tiles.

A slot's place is found by counting the slots that go before it, so the sort is stable and needs no atomics and no
zeroed memory. Few slots take one launch. Many are counted in chunks first, and the counts scanned. The last
launch has blocks to spare, so it also quantizes the layer's input when a plan asks for that.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ck_moe.launch import INTERPRETED, launch
from ck_moe.packed import PackedLayout
from ck_moe.primitives import start_next_kernel, wait_for_inputs, widen
from ck_moe.quantize import quantize_inputs
from ck_moe.routing_kernel import local_expert
from ck_moe.scratch import Scratch
from ck_moe.tile_table import group_bins, write_tiles

ONE_LAUNCH_SLOTS = (256, 512, 1024, 2048)  # a kernel for each: it compares every slot with this many
MAX_SLOTS = 2**30
_CHUNK = 256
_SCANNED_EXPERTS = 8
_QUANTIZED_PANELS = 32  # for each block


class SortedSlots(NamedTuple):
    """Only what the first `live_tiles` tiles cover is written. A tile with fewer than `tile` slots is padded."""

    slots: torch.Tensor  # int32 [T * top_k]: local slots by expert, then by slot, with no gaps
    weights: torch.Tensor | None  # fp32, in the order of `slots`
    tiles: torch.Tensor  # int32 [most tiles, 3]: expert, first index into `slots`, count
    live_tiles: torch.Tensor  # int32 [1]
    claimed: torch.Tensor  # int32 [2], zero: the work counters of the two GEMMs


class SortBuffers(NamedTuple):
    result: SortedSlots
    counts: torch.Tensor | None  # int32 [1 + chunks, bins]: the totals, then each chunk's

    @classmethod
    def take(cls, scratch: Scratch, slots: int, experts: int, tile: int, weighted: bool = True) -> "SortBuffers":
        most_tiles = (slots + min(experts, slots) * (tile - 1)) // tile
        result = SortedSlots(
            scratch.take(torch.int32, slots),
            scratch.take(torch.float32, slots) if weighted else None,
            scratch.take(torch.int32, most_tiles, 3),
            scratch.take(torch.int32, 1),
            scratch.take(torch.int32, 2),
        )
        chunked = slots > ONE_LAUNCH_SLOTS[-1]
        return cls(
            result, scratch.take(torch.int32, 1 + triton.cdiv(slots, _CHUNK), group_bins(experts)) if chunked else None
        )


class InputsToQuantize(NamedTuple):
    """`codes` and `scales` get a row for each token, or with smoothing one for each slot."""

    x: torch.Tensor
    smoothing: torch.Tensor | None
    codes: torch.Tensor
    scales: torch.Tensor
    layout: PackedLayout


def check_ids(ids: torch.Tensor, expert_map: torch.Tensor | None) -> None:
    if ids.ndim != 2 or ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"ids must be [tokens, top_k] in int32 or int64, not {ids.dtype} {list(ids.shape)}")
    check_slots(ids.numel(), expert_map, ids.device)


def check_slots(slots: int, expert_map: torch.Tensor | None, device: torch.device) -> None:
    if slots > MAX_SLOTS:
        raise ValueError(f"tokens x top_k is {slots}; ck_moe takes at most {MAX_SLOTS} in one call")
    if expert_map is None:
        return
    if expert_map.ndim != 1 or not len(expert_map) or expert_map.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"expert_map must be 1-D in int32 or int64, not {expert_map.dtype} {list(expert_map.shape)}")
    if expert_map.device != device:
        raise ValueError(f"expert_map is on {expert_map.device}, but the other inputs are on {device}")


def sort_into(
    buffers: SortBuffers,
    ids: torch.Tensor,
    weights: torch.Tensor | None,
    expert_map: torch.Tensor | None,
    experts: int,
    tile: int,
    inputs: InputsToQuantize | None = None,
) -> SortedSlots:
    slots, device, bins = ids.numel(), ids.device, group_bins(experts)
    source = ids, expert_map, slots, experts if expert_map is None else len(expert_map), experts, bins
    if buffers.counts is None:
        others = next(size for size in ONE_LAUNCH_SLOTS if slots <= size)
        own, warps = 64 if INTERPRETED else max(4, others // 256), 8
    else:
        chunks = len(buffers.counts) - 1
        launch(_count_kernel, (chunks,), device, *source, buffers.counts, _CHUNK)
        launch(_scan_kernel, (bins // _SCANNED_EXPERTS,), device, buffers.counts, chunks, bins, _SCANNED_EXPERTS)
        own, others, warps = _CHUNK if INTERPRETED else 64, _CHUNK, 4
    blocks = 1 + triton.cdiv(slots, own) + (triton.cdiv(inputs.scales.numel(), _QUANTIZED_PANELS) if inputs else 0)
    quantizing = (*inputs, ids.shape[1], _QUANTIZED_PANELS) if inputs else (None,) * 7
    arguments = *source, buffers.counts, weights, *buffers.result, tile, own, others, *quantizing
    launch(_place_kernel, (blocks,), device, *arguments, num_warps=warps)
    return buffers.result._replace(weights=None) if weights is None else buffers.result


@triton.jit
def _experts_of(
    ids: tl.tensor, expert_map: tl.tensor, slot: tl.tensor, slots: tl.tensor, GLOBAL: tl.constexpr, LOCAL: tl.constexpr
) -> tl.tensor:
    return local_expert(tl.load(ids + slot, slot < slots, -1), expert_map, GLOBAL, LOCAL)


@triton.jit
def _histogram(expert: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    return tl.histogram(tl.maximum(expert, 0), BINS, expert >= 0)


@triton.jit(do_not_specialize=["slots"])
def _count_kernel(
    ids: tl.tensor,
    expert_map: tl.tensor,
    slots: tl.tensor,
    GLOBAL: tl.constexpr,
    LOCAL: tl.constexpr,
    BINS: tl.constexpr,
    counts: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    start_next_kernel()
    wait_for_inputs()
    chunk = tl.program_id(0)
    expert = _experts_of(ids, expert_map, chunk * CHUNK + tl.arange(0, CHUNK), slots, GLOBAL, LOCAL)
    tl.store(counts + (1 + chunk).to(tl.int64) * BINS + tl.arange(0, BINS), _histogram(expert, BINS))


@triton.jit(do_not_specialize=["chunks"])
def _scan_kernel(counts: tl.tensor, chunks: tl.tensor, BINS: tl.constexpr, EXPERTS: tl.constexpr) -> None:
    """Replace each chunk's counts by the sum of the chunks before it, and write the totals."""
    start_next_kernel()
    wait_for_inputs()
    expert = tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS)
    total = tl.zeros((EXPERTS,), tl.int32)
    for first in range(0, chunks, 256):
        chunk = first + tl.arange(0, 256)[:, None]
        cells = counts + (1 + chunk).to(tl.int64) * BINS + expert[None, :]
        count = tl.load(cells, chunk < chunks, 0)
        tl.store(cells, total[None, :] + tl.cumsum(count, 0) - count, chunk < chunks)
        total += tl.sum(count, 0)
    tl.store(counts + expert, total)


@triton.jit(do_not_specialize=["slots", "tile"])
def _place_kernel(
    ids: tl.tensor,
    expert_map: tl.tensor,
    slots: tl.tensor,
    GLOBAL: tl.constexpr,
    LOCAL: tl.constexpr,
    BINS: tl.constexpr,
    counts: tl.tensor,
    weights: tl.tensor,
    sorted_slots: tl.tensor,
    sorted_weights: tl.tensor,
    tiles: tl.tensor,
    live_tiles: tl.tensor,
    claimed: tl.tensor,
    tile: tl.tensor,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
    x: tl.tensor,
    smoothing: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    W: tl.constexpr,
    TOP_K: tl.constexpr,
    PANELS: tl.constexpr,
) -> None:
    """Block 0 writes the tiles, the next place OWN slots each, and any left quantize x.

    With `counts`, OTHERS is the chunk size.
    """
    start_next_kernel()
    wait_for_inputs()
    if x is not None:
        spare = tl.program_id(0) - 1 - tl.cdiv(slots, OWN)
        if spare >= 0:
            piece = spare.to(tl.int64) * PANELS + tl.arange(0, PANELS)[:, None]
            row = piece // W.panels
            if smoothing is None:
                quantize_inputs(x, None, codes, scales, piece, row, None, row < slots // TOP_K, W)
            else:
                smoother = _experts_of(ids, expert_map, row, slots, GLOBAL, LOCAL)
                quantize_inputs(x, smoothing, codes, scales, piece, row // TOP_K, smoother, smoother >= 0, W)
            return
    if tl.program_id(0) == 0:
        if counts is None:
            totals = _histogram(_experts_of(ids, expert_map, tl.arange(0, OTHERS), slots, GLOBAL, LOCAL), BINS)
        else:
            totals = tl.load(counts + tl.arange(0, BINS))
        write_tiles(totals, None, (tiles, live_tiles, claimed), tile)
    else:
        first_own = (tl.program_id(0) - 1) * OWN
        slot = first_own + tl.arange(0, OWN)
        expert = _experts_of(ids, expert_map, slot, slots, GLOBAL, LOCAL)
        local = expert >= 0
        chunk = first_own // OTHERS
        other = tl.arange(0, OTHERS)
        theirs = _experts_of(ids, expert_map, chunk * OTHERS + other, slots, GLOBAL, LOCAL)
        key, their_key = expert * OTHERS + slot % OTHERS, tl.where(theirs < 0, BINS, theirs) * OTHERS + other
        if counts is None:
            place = tl.sum((their_key[None, :] < key[:, None]).to(tl.int32), 1)
        else:
            # Those of the chunk's slots that have this expert and come earlier, after all slots of earlier chunks.
            distance = (their_key[:, None] - expert[None, :] * OTHERS).to(tl.uint32)
            place = tl.sum((distance < (slot % OTHERS).to(tl.uint32)[None, :]).to(tl.int32), 0)
            totals = tl.load(counts + tl.arange(0, BINS))
            place += tl.gather(tl.cumsum(totals, 0) - totals, tl.maximum(expert, 0), 0)
            place += tl.load(counts + (1 + chunk).to(tl.int64) * BINS + expert, local, 0)
        tl.store(sorted_slots + place, slot, local)
        if weights is not None:
            tl.store(sorted_weights + place, widen(tl.load(weights + slot, local)), local)
