"""A layer's parameters, shuffled where they lie.

Their shape tells their layout, as a flag would not survive rewrapping or a reload: plain weights are 3-D and shuffled
ones 4-D. A w13 bias whose rows were interleaved becomes [E, 2, I]. Nothing but the parameters is kept between calls.
"""

import contextlib
from collections.abc import Iterator

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.utils import is_weights_pre_processed, replace_parameter

import ck_moe
from vllm_ck_moe.activations import ActivationSpec


class ExpertWeights:
    def __init__(self, layer: RoutedExperts, spec: ActivationSpec) -> None:
        self._layer = layer
        self._activation = spec.resolve()
        self._interleaved = spec.interleaved

    @property
    def is_shuffled(self) -> bool:
        return self._layer.w13_weight.ndim == 4

    def shuffle(self) -> None:
        """Does nothing the second time. After a reload, the parameters keep their addresses."""
        layer = self._layer
        if self.is_shuffled:
            return
        if is_weights_pre_processed():
            raise RuntimeError(
                f"{layer.layer_name}: the shared weights were prepared without ck-moe; "
                "give every process that shares them the same VLLM_CK_MOE"
            )
        w13_bias, w2_bias = self._biases()
        experts = ck_moe.prepare_experts(
            layer.w13_weight.data,
            layer.w2_weight.data,
            self._activation,
            w13_bias=w13_bias,
            w2_bias=w2_bias,
            interleaved=self._interleaved,
            in_place=True,
        )
        replace_parameter(layer, "w13_weight", experts.w13)
        replace_parameter(layer, "w2_weight", experts.w2)
        if self._interleaved and experts.w13_bias is not None:
            replace_parameter(layer, "w13_bias", experts.w13_bias.unflatten(1, (2, -1)))

    def experts(self) -> ck_moe.Experts:
        layer = self._layer
        if not self.is_shuffled:
            raise RuntimeError(f"{layer.layer_name}: the weights were loaded, but not yet processed after loading")
        sizes = layer.hidden_size, layer.intermediate_size_per_partition
        return ck_moe.Experts(layer.w13_weight, layer.w2_weight, *sizes, self._activation, *self._biases())

    @contextlib.contextmanager
    def as_plain(self, param: torch.Tensor, expert: int | None) -> Iterator[torch.Tensor]:
        """Lend a loader `param` in its checkpoint layout, for writing one local expert or (with None) all of them."""
        layer, experts = self._layer, self.experts()
        if param is layer.w13_weight or param is layer.w2_weight:
            is_up = param is layer.w13_weight
            layout, interleaved = (experts.up_layout, self._interleaved) if is_up else (experts.down_layout, False)
            stored = param.data if expert is None else param.data[expert : expert + 1]
            plain = layout.unshuffle(stored, interleaved)
            yield plain.expand(len(param), -1, -1)
            stored.copy_(layout.shuffle(plain, interleaved))
        elif self._interleaved and param is getattr(layer, "w13_bias", None):
            plain = param.data.transpose(1, 2).flatten(1)
            yield plain
            param.data.copy_(plain.unflatten(1, (-1, 2)).transpose(1, 2))
        else:
            yield param

    def _biases(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        layer = self._layer
        return (layer.w13_bias.flatten(1), layer.w2_bias) if layer.moe_config.has_bias else (None, None)
