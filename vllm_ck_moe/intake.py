"""The weights that go round vLLM's weight loader: those to pack, and converted ones that go straight to their place."""

import contextlib
from abc import ABC, abstractmethod

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ck_moe import twelve_bit
from vllm_ck_moe.converted import Converted
from vllm_ck_moe.packing import BATCH, Rows, checked_shifts
from vllm_ck_moe.shards import SHARDS, Loaded, Shard, moved
from vllm_ck_moe.weights import ExpertWeights

_BATCH_BYTES = 64 << 20
_BATCHES_IN_A_LAYER = 16  # at least, as packing needs several times a batch's memory


class Intake(ABC):
    def __init__(self, layer: RoutedExperts, weights: ExpertWeights) -> None:
        self._layer, self._weights = layer, weights

    def takes(self, param: torch.Tensor, loaded: Loaded, shard_id: str) -> bool:
        shard = SHARDS.get(shard_id)
        return shard is not None and param is self._layer._parameters.get(f"{shard.matrix}_weight")

    def load(self, param: torch.Tensor, loaded: Loaded, shard_id: str, expert: int, local: int) -> None:
        """`loaded` is one expert's matrix, or a stack of those of all this rank's experts."""
        shard = SHARDS[shard_id]
        if loaded.ndim == 2:
            self._load_matrix(param, loaded.mT if shard.transposed else loaded, shard, expert, local)
            return
        if loaded.ndim != 3 or len(loaded) != len(param):
            raise shard.misfit(self._layer, expert, loaded)
        for index, matrix in enumerate(loaded):
            self.load(param, matrix, shard_id, expert + index, index)

    @abstractmethod
    def _load_matrix(self, param: torch.Tensor, whole: Loaded, shard: Shard, expert: int, local: int) -> None:
        """`whole` is [out, in]."""


class Placer(Intake):
    """Spares 16-bit weights from a converted checkpoint the shuffle after loading."""

    def takes(self, param: torch.Tensor, loaded: Loaded, shard_id: str) -> bool:
        layer, weights = self._layer, self._weights
        if weights.arrive_shuffled is False or not super().takes(param, loaded, shard_id):
            return False
        if weights.arrive_shuffled is None:  # The first matrix decides for all, since gate and up rows mingle.
            shard = SHARDS[shard_id]
            fits = isinstance(loaded, Converted) and shard.share(layer, loaded).shape[-2:] == shard.size(layer)
            weights.arrive_shuffled = fits and weights.can_arrive_shuffled()
        return weights.arrive_shuffled

    def _load_matrix(self, param: torch.Tensor, whole: Loaded, shard: Shard, expert: int, local: int) -> None:
        share = shard.share(self._layer, whole)
        if share.shape != shard.size(self._layer):
            raise shard.misfit(self._layer, expert, share)
        layout = self._weights.layout(shard.matrix)
        layout.shuffle_half(moved(share, param.device), shard.half or 0, param.data[local])


class Packer(Intake):
    """Fills the parameters of `formats.TwelveBit`."""

    def _load_matrix(self, param: torch.Tensor, whole: Loaded, shard: Shard, expert: int, local: int) -> None:
        layer, weights = self._layer, self._weights
        share, room = shard.share(layer, whole), shard.size(layer)
        rows, depth = share.shape
        if rows > room[0] or depth > room[1] or depth % 2:  # Some models pad their layers.
            raise shard.misfit(layer, expert, share)
        first_row = (shard.half or 0) * room[0]
        with contextlib.ExitStack() as lent:
            stacks = [param, layer._parameters[f"{shard.matrix}_{weights.format.scales}"]]
            if running := weights.is_shuffled:
                stacks = [lent.enter_context(weights.as_plain(stack, local)) for stack in stacks]
            values, shifts = (stack.data[local, first_row : first_row + rows] for stack in stacks)
            values = values[:, : depth // 2 * 3]
            if param.is_meta:  # A layerwise reload is only counting what would be copied.
                values.copy_(torch.empty_like(values))
            elif isinstance(share, Converted) and share.has_packed_rows:
                BATCH.flush()  # or rows left by a failed load would land on these later
                planes = share.planes(param.device)
                values.copy_(twelve_bit.interleave(planes))
                shifts.copy_(planes.shifts)
            else:
                self._pack(shard.name(layer, expert), whole, share, values, shifts)
                if running or not share.is_cpu:  # A sender may reuse its buffer on the GPU, or switch streams.
                    BATCH.flush()

    def _pack(self, name: str, whole: Loaded, share: Loaded, values: torch.Tensor, shifts: torch.Tensor) -> None:
        whole_shifts = None
        if share.shape[1] != whole.shape[1]:  # Found where the rows lie, so that only the share moves.
            whole_shifts = checked_shifts(name, moved(whole, whole.device).bfloat16())
        weights = moved(share, values.device).to(torch.bfloat16, copy=values.is_cpu)
        most_bytes = self._batch_bytes()
        step = max(1, most_bytes // (2 * weights.shape[1]))
        for start in range(0, len(weights), step):
            cut = slice(start, start + step)
            given = None if whole_shifts is None else whole_shifts[cut]
            BATCH.add(Rows(name, weights[cut], given, values[cut], shifts[cut]), most_bytes)

    def _batch_bytes(self) -> int:
        layer = self._layer
        matrices = layer.local_num_experts * (layer.moe_config.w13_num_shards + 1)
        layer_bytes = 2 * matrices * layer.hidden_size * layer.intermediate_size_per_partition
        return min(_BATCH_BYTES, layer_bytes // _BATCHES_IN_A_LAYER)
