"""A layer's parameters, shuffled where they lie.

Their shape tells their layout, as a flag would not survive rewrapping or a reload: plain weights are 3-D and shuffled
ones 4-D. A w13 bias whose rows were interleaved becomes [E, 2, I]. Nothing but the parameters is kept between calls.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.utils import is_weights_pre_processed, replace_parameter
from vllm.utils.math_utils import cdiv

import ck_moe
from ck_moe.quantized import check_ranges
from vllm_ck_moe.activations import ActivationSpec
from vllm_ck_moe.formats.base import MATRICES, Format

Plain = torch.Tensor | ck_moe.Quantized
Conversion = Callable[[torch.Tensor], torch.Tensor]


class ExpertWeights:
    def __init__(self, layer: RoutedExperts, format: Format, spec: ActivationSpec) -> None:
        self.format = format
        self._layer = layer
        self._activation = spec.resolve()
        self._interleaved = spec.interleaved
        self._values = [f"{matrix}_{format.values}" for matrix in MATRICES]
        self._scales = [f"{matrix}_{format.scales}" for matrix in MATRICES if format.scales]

    @property
    def is_shuffled(self) -> bool:
        return self._layer._parameters[self._values[0]].ndim == 4

    def shuffle(self) -> None:
        """Does nothing the second time. After a reload, the parameters keep their addresses."""
        layer, format = self._layer, self.format
        if self.is_shuffled:
            return
        if is_weights_pre_processed():
            raise RuntimeError(
                f"{layer.layer_name}: the shared weights were prepared without ck-moe; "
                "give every process that shares them the same VLLM_CK_MOE"
            )
        w13, w2 = (format.take(layer, matrix) for matrix in MATRICES)
        if (hidden := layer.moe_config.hidden_dim_unpadded) < layer.hidden_size:  # as all-to-all libraries ask
            _clear_padding(w13, 2, hidden, format.scheme)
            _clear_padding(w2, 1, hidden, format.scheme)
        for matrix in MATRICES:
            format.tidy(layer, matrix)
        w13_bias, w2_bias = self._biases()
        experts = ck_moe.prepare_experts(
            w13,
            w2,
            self._activation,
            scheme=format.scheme,
            w13_bias=w13_bias,
            w2_bias=w2_bias,
            interleaved=self._interleaved,
            in_place=True,
        )
        shuffled = experts.w13, experts.w2, experts.w13_scales, experts.w2_scales
        for name, tensor in zip(self._values + self._scales, shuffled, strict=False):
            replace_parameter(layer, name, tensor)
        if self._interleaved and experts.w13_bias is not None:
            replace_parameter(layer, "w13_bias", experts.w13_bias.unflatten(1, (2, -1)))

    def experts(self) -> ck_moe.Experts:
        layer, params = self._layer, self._layer._parameters
        if not self.is_shuffled:
            raise RuntimeError(f"{layer.layer_name}: the weights were loaded, but not yet processed after loading")
        w13, w2, *scales = [params[name] for name in self._values + self._scales]
        sizes = layer.hidden_size, layer.intermediate_size_per_partition
        return ck_moe.Experts(w13, w2, *sizes, self._activation, *self._biases(), self.format.scheme, *scales)

    @contextlib.contextmanager
    def as_plain(self, param: torch.Tensor, expert: int | None) -> Iterator[torch.Tensor]:
        """Lend a loader `param` in its checkpoint layout, for writing one local expert or (with None) all of them."""
        name = next((name for name, held in self._layer._parameters.items() if held is param), "")
        if not (conversions := self._conversions(name)):
            yield param
            return
        to_plain, to_stored = conversions
        stored = param.data if expert is None else param.data[expert : expert + 1]
        plain = to_plain(stored).contiguous()
        lent = plain.expand(len(param), *plain.shape[1:])
        vars(lent).update(vars(param))  # they tell the loader how to shard it
        yield lent
        stored.copy_(to_stored(plain))

    def _conversions(self, name: str) -> tuple[Conversion, Conversion] | None:
        """From the stored layout to the checkpoint's, and back. None where they are the same."""
        format, (matrix, _, suffix) = self.format, name.partition("_")
        interleaved = self._interleaved and matrix == "w13"
        if suffix == "bias" and interleaved:
            return lambda stored: stored.mT.flatten(1), lambda plain: plain.unflatten(1, (-1, 2)).mT
        if suffix == "input_scale":  # never read, and left as `Format.tidy` wants it
            return torch.ones_like, torch.ones_like
        if suffix not in (format.values, format.scales, format.zeros):
            return None
        if not format.takes_pushes:
            raise RuntimeError(
                f"{self._layer.layer_name}: ck-moe cannot write {name} into a running layer of this format; "
                "update it with reload_weights"
            )
        experts = self.experts()
        layout: Any
        values, layout = (experts.w13, experts.up_layout) if matrix == "w13" else (experts.w2, experts.down_layout)
        if suffix == format.values:
            return partial(layout.unshuffle, interleaved=interleaved), partial(layout.shuffle, interleaved=interleaved)

        def lend_scales(stored: torch.Tensor) -> torch.Tensor:
            return format.loaded_scales(matrix, layout.unshuffle_scales(stored, interleaved)[0])

        def store_scales(plain: torch.Tensor) -> torch.Tensor:
            scales = format.kernel_scales(matrix, plain)
            check_ranges(matrix, ck_moe.Quantized(values, scales), layout.encoding)
            return layout.shuffle_scales(scales, None, interleaved)

        return lend_scales, store_scales

    def _biases(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        params = self._layer._parameters
        w13_bias = params.get("w13_bias")
        return None if w13_bias is None else w13_bias.flatten(1), params.get("w2_bias")


def _clear_padding(plain: Plain, axis: int, size: int, scheme: ck_moe.Scheme | None) -> None:
    """Zero w13's columns (axis 2) or w2's rows (axis 1) from `size` on. No loader fills them, and NaN would spread."""

    def clear(tensor: torch.Tensor | None, start: int) -> None:
        if tensor is not None:
            tensor.movedim(axis, 0)[start:].zero_()

    if isinstance(plain, torch.Tensor):
        clear(plain, size)
    elif scheme is not None:
        clear(plain.values, size * scheme.bits // 8 if axis == 2 else size)
        if block := scheme.w13_block[1] if axis == 2 else scheme.w2_block[0]:
            clear(plain.scales, cdiv(size, block))
            clear(plain.zeros, cdiv(size, block))
