"""Add each token's partial outputs in a fixed order, so that the same input always gives the same bits."""

import torch
import triton
import triton.language as tl

from ck_moe.epilogues import LayerRule, load_routing_weights
from ck_moe.launch import INTERPRETED, launch
from ck_moe.layout import swap_digits
from ck_moe.packed import swap_columns
from ck_moe.primitives import below, narrow, start_next_kernel, wait_for_inputs, widen
from ck_moe.routing_kernel import local_expert
from ck_moe.sort import ONE_LAUNCH_SLOTS


def combine(
    parts: torch.Tensor,
    weights: torch.Tensor | None,
    ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    out: torch.Tensor,
    layer: LayerRule,
    shuffled: bool,
) -> None:
    """out [T, H] = the sum of parts [T, top_k, slices, H] over the slots that have a local expert.

    `weights` are given if the parts still lack them. `shuffled` parts have their columns in `swap_digits` order.
    """
    tokens, top_k, slices, hidden = parts.shape
    widest = triton.next_power_of_2(hidden)
    if slices == 1:
        # Blocks that start early crowd onto the first multiprocessors to fall idle, so a small batch takes small ones.
        depth, width = 1, min(widest, 256 if tokens * top_k <= ONE_LAUNCH_SLOTS[-1] else 1024)
    else:  # few tokens with many parts each: spread them over many blocks, and load all parts at once
        depth = min(triton.next_power_of_2(top_k * slices), 256)
        width = min(widest, max(16, 4096 // depth))
    if INTERPRETED:
        width = widest
    arguments = parts, weights, ids, expert_map, out, layer, slices, hidden, depth, width, shuffled
    # Left to itself, ptxas saves registers by waiting for each part before it asks for the next.
    launch(_combine_kernel, (tokens * triton.cdiv(hidden, width),), out.device, *arguments, maxnreg=64)


@triton.jit
def _combine_kernel(
    parts: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    out: tl.tensor,
    LAYER: tl.constexpr,
    SLICES: tl.constexpr,
    HIDDEN: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    SHUFFLED: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = LAYER.top_k * SLICES
    BLOCKS: tl.constexpr = (HIDDEN + WIDTH - 1) // WIDTH
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * WIDTH + tl.arange(0, WIDTH)
    inside = below(column, HIDDEN, WIDTH)
    start_next_kernel()
    wait_for_inputs()
    total = tl.zeros((DEPTH, WIDTH), tl.float32)
    for first in tl.static_range(0, PARTS, DEPTH):
        part = first + tl.arange(0, DEPTH)[:, None]
        slot, real = token * LAYER.top_k + part // SLICES, below(part, PARTS, DEPTH)
        written = local_expert(tl.load(ids + slot, real, -1), expert_map, LAYER.global_experts, LAYER.experts) >= 0
        # Without a map nearly all parts are written, and loading them need not wait for the ids.
        wanted = real if expert_map is None else written
        values = tl.load(parts + (token * PARTS + part) * HIDDEN + column[None, :], wanted & inside[None, :], 0.0)
        total += tl.where(written, widen(values) * load_routing_weights(weights, slot, real), 0.0)
    result = narrow(tl.sum(total, 0), out.dtype.element_ty)
    if SHUFFLED and SLICES == 1:  # moving the values keeps the stores wide
        result = swap_columns(result[None, :]).reshape(WIDTH)
    elif SHUFFLED:
        column = swap_digits(column)
    tl.store(out + token * HIDDEN + column, result, inside)
