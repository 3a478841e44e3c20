"""The sort as a public op: its checks, and buffers of its own."""

import torch

from ck_moe.launch import FLOATS, dense, dense_or_none
from ck_moe.opaque import opaque
from ck_moe.routing import MAX_EXPERTS
from ck_moe.scratch import Scratch
from ck_moe.sort import MAX_SLOTS, SortBuffers, SortedSlots, check_ids, sort_into


def sort_slots(
    ids: torch.Tensor,
    num_experts: int,
    tile: int,
    expert_map: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
) -> SortedSlots:
    """Sort ids [T, top_k] over `num_experts` local experts. Slots with no local expert are left out."""
    check_ids(ids, expert_map)
    for name, value, most in (("num_experts", num_experts, MAX_EXPERTS), ("tile", tile, MAX_SLOTS)):
        if not isinstance(value, int) or not 1 <= value <= most:
            raise ValueError(f"{name} must be an integer from 1 to {most}, not {value}")
    if weights is not None:
        if weights.dtype not in FLOATS:
            raise ValueError(f"weights must be bfloat16, float16 or float32, not {weights.dtype}")
        if weights.shape != ids.shape or weights.device != ids.device:
            found = f"{list(weights.shape)} on {weights.device}"
            raise ValueError(f"weights must have the shape and device of ids, not {found}")
        weights = weights.detach()
    result, counts = SortBuffers.take(Scratch(ids.device), ids.numel(), num_experts, tile, weights is not None)
    _sort_slots(ids, weights, expert_map, num_experts, tile, *result, counts)
    return result


@opaque("slots", "sorted_weights", "tiles", "live_tiles", "claimed", "counts")
def _sort_slots(
    ids: torch.Tensor,
    weights: torch.Tensor | None,
    expert_map: torch.Tensor | None,
    experts: int,
    tile: int,
    slots: torch.Tensor,
    sorted_weights: torch.Tensor | None,
    tiles: torch.Tensor,
    live_tiles: torch.Tensor,
    claimed: torch.Tensor,
    counts: torch.Tensor | None,
) -> None:
    buffers = SortBuffers(SortedSlots(slots, sorted_weights, tiles, live_tiles, claimed), counts)
    sort_into(buffers, dense(ids), dense_or_none(weights), dense_or_none(expert_map), experts, tile)
