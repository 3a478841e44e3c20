"""The sort, beside vLLM's. Their outputs differ in form, so each is read as the expert that it gives each slot."""

from collections.abc import Sequence

import torch

import ck_moe
from ck_moe.reference import RelativeError
from vllm_ck_moe.bench.ops.shapes import Sort
from vllm_ck_moe.bench.ops.trial import Contender, Copies, Trial

_EXACT = RelativeError(0, 0)


def random_ids(tokens: int, top_k: int, experts: int, device: torch.device) -> torch.Tensor:
    return torch.rand(tokens, experts, device=device).topk(top_k).indices.int()


def sort(shape: Sort, device: torch.device) -> Trial:
    ids = random_ids(shape.tokens, shape.top_k, shape.experts, device)

    def peer(copy: torch.Tensor) -> Sequence[torch.Tensor]:
        from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

        return moe_align_block_size(copy, shape.tile, shape.experts)

    def by_slot(slots: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        return torch.full_like(ids, -1).flatten().index_put((slots,), experts).view(1, -1)

    def our_experts(output: ck_moe.SortedSlots) -> torch.Tensor:
        experts, _, counts = output.tiles[: int(output.live_tiles)].unbind(1)
        return by_slot(output.slots, experts.repeat_interleave(counts))

    def peer_experts(output: Sequence[torch.Tensor]) -> torch.Tensor:
        slots, experts, padded = output
        slots, experts = slots[: int(padded)], experts.repeat_interleave(shape.tile)[: int(padded)]
        live = slots < ids.numel()
        return by_slot(slots[live], experts[live])

    copies = Copies(ids)
    ours = copies.given_to(lambda copy: ck_moe.sort_slots(copy, shape.experts, shape.tile))
    sides = Contender(ours, our_experts), Contender(copies.given_to(peer), peer_experts)
    return Trial(*sides, ids.view(1, -1).double(), _EXACT)
