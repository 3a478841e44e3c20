"""The weights that go round vLLM's weight loader, as a model has too many tensors to spend much Python on each."""

import contextlib

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ck_moe import twelve_bit
from ck_moe_weights import panels
from ck_moe_weights.marker import Matrix
from vllm_ck_moe.converted import Converted
from vllm_ck_moe.formats.base import MATRICES
from vllm_ck_moe.packing import BATCH, Rows, checked_shifts
from vllm_ck_moe.shards import SHARDS, Loaded, Shard, moved
from vllm_ck_moe.weights import ExpertWeights

_BATCH_BYTES = 64 << 20
_BATCHES_IN_A_LAYER = 16  # at least, as a batch needs several times its own memory for a moment


class Intake:
    def __init__(self, layer: RoutedExperts, weights: ExpertWeights) -> None:
        self._layer, self._weights = layer, weights
        self._names = {matrix: f"{matrix}_{weights.format.values}" for matrix in MATRICES}

    def load(self, param: torch.Tensor, loaded: Loaded, shard_id: str, expert: int) -> bool | None:
        """Whether the expert is this rank's, or None if the tensor is left to vLLM's loader."""
        shard = SHARDS.get(shard_id)
        if shard is None or param is not self._layer._parameters[self._names[shard.matrix]]:
            return None
        local = self._layer._map_global_expert_id_to_local_expert_id(expert)
        return False if local == -1 else self._load(param, loaded, shard, expert, local) or None

    def _load(self, param: torch.Tensor, loaded: Loaded, shard: Shard, expert: int, local: int) -> bool:
        """`loaded` is one expert's matrix, or a stack of those of all this rank's experts. False declines it."""
        raise NotImplementedError

    def finish(self) -> None:
        """Leave the parameters in plain order."""
        raise NotImplementedError


class Untiler(Intake):
    """Copies a converted checkpoint's tiles as they lie, and puts many experts in order at once."""

    def __init__(self, layer: RoutedExperts, weights: ExpertWeights) -> None:
        super().__init__(layer, weights)
        # The local experts and halves that hold tiles. For the first load only: a reload that failed half-way would
        # leave entries for the next, which may bypass the weight loader.
        self._tiled: dict[str, set[tuple[int, int]]] | None = {matrix: set() for matrix in MATRICES}

    def _halves(self, matrix: str) -> int:
        return self._layer.moe_config.w13_num_shards if matrix == "w13" else 1

    def _load(self, param: torch.Tensor, loaded: Loaded, shard: Shard, expert: int, local: int) -> bool:
        if self._tiled is None:
            return False
        tiled, half = self._tiled[shard.matrix], shard.half or 0
        tiles = self._fitting_tiles(param, loaded, shard)
        if tiles is None:
            if tiled:  # A checkpoint may hold a matrix twice.
                tiled -= {(each, half) for each in (range(len(param)) if loaded.ndim == 3 else [local])}
            return False
        target = param.data.view(-1, *tiles.shape)[local * self._halves(shard.matrix) + half]
        target.copy_(tiles if torch.get_num_threads() == 1 else panels.moved(tiles, param.device))
        tiled.add((local, half))
        return True

    def _fitting_tiles(self, param: torch.Tensor, loaded: Loaded, shard: Shard) -> torch.Tensor | None:
        """This rank's tiles, if vLLM's loader would do no more than fill the parameter's rows with their values."""
        if not isinstance(loaded, Converted) or shard.transposed or loaded.dtype != param.dtype:
            return None
        if getattr(param, "is_transposed", False) or self._layer.quant_method.uses_meta_device:
            return None
        share, (_, rows, columns) = shard.share(self._layer, loaded), param.shape
        return share.tiles() if share.shape == (rows // self._halves(shard.matrix), columns) else None

    def finish(self) -> None:
        for matrix, tiled in (self._tiled or {}).items():
            if not tiled:
                continue
            stack, halves = self._layer._parameters[self._names[matrix]].data, self._halves(matrix)
            slots = stack.view(len(stack) * halves, -1, stack.shape[-1])
            if len(tiled) == len(slots):
                groups = slots.chunk(_BATCHES_IN_A_LAYER)
            else:
                groups = tuple(slots[local * halves + half] for local, half in tiled)
            share = Matrix("", "down", tuple(slots.shape[1:]))
            for group in groups:
                stored = group.view(*group.shape[:-2], *share.stored_shape).clone()
                tiles, _, _ = panels.covering_tiles(share, stored)
                group.view(tiles.shape).copy_(tiles)
        self._tiled = None


class Packer(Intake):
    """Fills the parameters of `formats.TwelveBit`."""

    def _load(self, param: torch.Tensor, loaded: Loaded, shard: Shard, expert: int, local: int) -> bool:
        if loaded.ndim == 2:
            self._load_matrix(param, loaded.mT if shard.transposed else loaded, shard, expert, local)
        elif loaded.ndim == 3 and len(loaded) == len(param):
            for index, matrix in enumerate(loaded):
                self._load(param, matrix, shard, expert + index, index)
        else:
            raise shard.misfit(self._layer, expert, loaded)
        return True

    def finish(self) -> None:
        BATCH.flush()

    def _load_matrix(self, param: torch.Tensor, whole: Loaded, shard: Shard, expert: int, local: int) -> None:
        """`whole` is [out, in]."""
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
            values = stacks[0].data[local, first_row : first_row + rows, : depth // 2 * 3]
            if param.is_meta:  # A layerwise reload is only counting what would be copied.
                values.copy_(torch.empty_like(values))
                return
            shifts = stacks[1].data[local, first_row : first_row + rows]
            if isinstance(share, Converted) and share.has_packed_rows:
                self._copy_codes(share, values, shifts)
            else:
                self._pack(shard.name(layer, expert), whole, share, values, shifts)
            if running or not share.is_cpu:  # A sender may reuse its buffer on the GPU, or switch streams.
                BATCH.flush()

    def _copy_codes(self, share: Converted, values: torch.Tensor, shifts: torch.Tensor) -> None:
        if (stored := share.packed_panels()) is not None:
            BATCH.add(Rows("", _own(stored, values.device), None, values, shifts), self._batch_bytes())
        else:
            planes = share.planes(values.device)
            values.copy_(twelve_bit.interleave(planes))
            shifts.copy_(planes.shifts)

    def _pack(self, name: str, whole: Loaded, share: Loaded, values: torch.Tensor, shifts: torch.Tensor) -> None:
        whole_shifts = None
        if share.shape[1] != whole.shape[1]:  # Found where the rows lie, so that only the share moves.
            whole_shifts = checked_shifts(name, moved(whole, whole.device).bfloat16())
        rows = Rows(name, _own(share, values.device).bfloat16(), whole_shifts, values, shifts)
        most_bytes = self._batch_bytes()
        for part in rows.in_parts(most_bytes):
            BATCH.add(part, most_bytes)

    def _batch_bytes(self) -> int:
        layer = self._layer
        matrices = layer.local_num_experts * (layer.moe_config.w13_num_shards + 1)
        layer_bytes = 2 * matrices * layer.hidden_size * layer.intermediate_size_per_partition
        return min(_BATCH_BYTES, layer_bytes // _BATCHES_IN_A_LAYER)


def _own(share: Loaded, device: torch.device) -> torch.Tensor:
    """On `device`, and safe from a reader that reuses its buffer on the CPU."""
    tensor = moved(share, device)
    return tensor.clone() if tensor.is_cpu else tensor
