"""How vLLM's weight loader deals out a checkpoint's matrices, for the weights that go round it."""

from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ck_moe_weights import panels
from vllm_ck_moe.converted import Converted

Loaded = torch.Tensor | Converted


class Shard(NamedTuple):
    """What one of vLLM's shard ids stands for."""

    matrix: str
    half: int | None = None  # of w13, unless it is all of it
    transposed: bool = False  # whether it comes as [in, out]

    def name(self, layer: RoutedExperts, expert: int) -> str:
        """As a checkpoint with tensors for each expert has it."""
        names = {0: layer.ckpt_gate_proj_name, 1: layer.ckpt_up_proj_name, None: "gate_up_proj"}
        return f"{layer.layer_name}.{expert}.{layer.ckpt_down_proj_name if self.matrix == 'w2' else names[self.half]}"

    def share(self, layer: RoutedExperts, whole: Loaded) -> Any:
        """This rank's part of [..., out, in]."""
        moe, axis = layer.moe_config, -1 if self.matrix == "w2" else -2
        size = whole.shape[axis] // moe.tp_size
        return whole if moe.tp_size == 1 else whole.narrow(axis, size * moe.tp_rank, size)

    def size(self, layer: RoutedExperts) -> tuple[int, int]:
        """The room that the layer has for a share."""
        hidden, intermediate = layer.hidden_size, layer.intermediate_size_per_partition
        if self.matrix == "w2":
            return hidden, intermediate
        return intermediate * (layer.moe_config.w13_num_shards if self.half is None else 1), hidden

    def misfit(self, layer: RoutedExperts, expert: int, share: Loaded) -> ValueError:
        sizes = f"{list(share.shape)}, but the layer has {list(self.size(layer))}"
        return ValueError(f"{self.name(layer, expert)}: this rank's share is {sizes}")


SHARDS = {
    "w1": Shard("w13", 0),
    "w3": Shard("w13", 1),
    "w2": Shard("w2"),
    "gpt_oss_w13": Shard("w13", transposed=True),
    "gpt_oss_w2": Shard("w2", transposed=True),
}


def moved(share: Loaded, device: torch.device) -> torch.Tensor:
    """On `device`. A transposed matrix crosses as it lies, since the CPU is slow to transpose it."""
    if isinstance(share, Converted):
        return share.restore(device)
    return panels.moved(share.mT, device).mT if share.stride(-1) != 1 else panels.moved(share, device)
