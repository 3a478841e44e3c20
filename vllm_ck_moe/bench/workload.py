"""Random weights and inputs for a shape, with the right answer and the floor. Imports no vLLM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

import torch

import ck_moe
from ck_moe import reference
from ck_moe_weights import MoEShape, Quantization
from vllm_ck_moe.bench.codes import WEIGHT_SPREAD, random_stack, scheme_of
from vllm_ck_moe.bench.shapes import Job

# What an H100 SXM sustains: reads from memory, and matrix arithmetic in 16 and 8 bits.
BYTES_PER_SECOND = 3.1e12
FLOPS_PER_SECOND = 790e12
FLOPS_PER_SECOND_8_BIT = 1500e12

CHECKED_ROWS = 64
_LOSER_PENALTY = 8.0
_COLD_BYTES = 800e6  # Many times any L2 cache.
_FEW_TOKENS, _MANY_CALLS, _FEW_CALLS = 256, 24, 4


def activation_of(shape: MoEShape) -> ck_moe.Activation:
    return ck_moe.Activation.named(shape.activation, shape.limit, shape.alpha, shape.beta, shape.gate_cap, shape.up_cap)


def routing_of(shape: MoEShape, device: torch.device | str) -> ck_moe.Routing:
    source = "cpu" if str(device) == "meta" else device  # Arithmetic on meta tensors imports all of Dynamo.
    bias = 0.01 * torch.randn(shape.experts, dtype=torch.float32, device=source) if shape.selection_bias else None
    return ck_moe.Routing(
        shape.top_k,
        scoring=shape.scoring,
        renormalize=shape.renormalize,
        bias=None if bias is None else bias.to(device),
        num_groups=shape.num_groups,
        top_groups=shape.top_groups,
    )


def cold_copies(shape: MoEShape, bytes_per_weight: float = 2) -> int:
    """How many layers a graph must cycle through for no call to find its weights in L2."""
    return copies_to_stay_cold(shape.experts * shape.weights_per_expert * bytes_per_weight)


def copies_to_stay_cold(layer_bytes: float) -> int:
    return max(1, min(_MANY_CALLS, round(_COLD_BYTES / layer_bytes)))


def floor_us(
    shape: MoEShape, tokens: int, active_experts: float, bytes_per_weight: float = 2, flops: float = FLOPS_PER_SECOND
) -> float:
    """The longer of moving the active experts, the input and the output, and of doing the arithmetic."""
    moved = active_experts * shape.weights_per_expert * bytes_per_weight + 4 * tokens * shape.hidden
    return least_us(moved, 2 * tokens * shape.top_k * shape.weights_per_expert, flops)


def least_us(moved_bytes: float, operations: float = 0, flops: float = FLOPS_PER_SECOND) -> float:
    return 1e6 * max(moved_bytes / BYTES_PER_SECOND, operations / flops)


def normal(*sizes: int, dtype: torch.dtype, device: torch.device | str, std: float = 1.0) -> torch.Tensor:
    return torch.empty(sizes, dtype=dtype, device=device).normal_(std=std)


def spread(size: int, count: int, device: torch.device | str) -> torch.Tensor:
    """`count` indices, evenly from the first of `size` to the last."""
    return torch.linspace(0, size - 1, count, device=device).round().long()


@dataclass(frozen=True)
class _RandomLayer:
    shape: MoEShape
    dtype: torch.dtype  # of the activations
    device: torch.device | str
    w13_bias: torch.Tensor | None
    w2_bias: torch.Tensor | None
    routing: ck_moe.Routing

    @staticmethod
    def _draw(shape: MoEShape, dtype: torch.dtype, device: torch.device | str) -> dict[str, Any]:
        widths = {"w13_bias": shape.intermediate * (1 + shape.gated), "w2_bias": shape.hidden}
        biases = {
            name: normal(shape.experts, width, dtype=dtype, device=device, std=WEIGHT_SPREAD)
            if shape.expert_bias
            else None
            for name, width in widths.items()
        }
        return {"shape": shape, "dtype": dtype, "device": device, "routing": routing_of(shape, device), **biases}

    def _answer(
        self, twin: Callable[..., torch.Tensor], x: torch.Tensor, logits: torch.Tensor, *weights: Any
    ) -> torch.Tensor:
        options = {"w13_bias": self.w13_bias, "w2_bias": self.w2_bias, "weight_on_input": self.shape.weight_on_input}
        return twin(x, *weights, activation_of(self.shape), *reference.route(logits, self.routing), **options)


@dataclass(frozen=True)
class PlainLayer(_RandomLayer):
    """A layer's unshuffled weights, gate rows first. `packed` says that our side holds them in 12 bits."""

    w13: torch.Tensor
    w2: torch.Tensor
    packed: bool = False

    @classmethod
    def random(
        cls, shape: MoEShape, dtype: torch.dtype, device: torch.device | str, packed: bool = False
    ) -> PlainLayer:
        w13, w2 = (
            normal(shape.experts, *sizes, dtype=dtype, device=device, std=WEIGHT_SPREAD)
            for sizes in ((shape.intermediate * (1 + shape.gated), shape.hidden), (shape.hidden, shape.intermediate))
        )
        return cls(w13=w13, w2=w2, packed=packed, **cls._draw(shape, dtype, device))

    def answer(self, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return self._answer(reference.fused_experts, x, logits, self.w13, self.w2)

    def floor_us(self, tokens: int, active_experts: float) -> float:
        return floor_us(self.shape, tokens, active_experts, 1.5 if self.packed else self.w13.element_size())


@dataclass(frozen=True)
class QuantizedLayer(_RandomLayer):
    """The same in a quantized format. The answer is that of the dequantized weights on unrounded activations."""

    w13: ck_moe.Quantized
    w2: ck_moe.Quantized
    quantization: Quantization

    @classmethod
    def random(
        cls, shape: MoEShape, quantization: Quantization, dtype: torch.dtype, device: torch.device | str
    ) -> QuantizedLayer:
        w13, w2 = (
            random_stack(quantization, (shape.experts, *sizes), dtype, device)
            for sizes in ((1 + shape.gated, shape.intermediate, shape.hidden), (1, shape.hidden, shape.intermediate))
        )
        return cls(w13=w13, w2=w2, quantization=quantization, **cls._draw(shape, dtype, device))

    @property
    def scheme(self) -> ck_moe.Scheme:
        return scheme_of(self.quantization, self.dtype)

    def answer(self, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return self._answer(reference.quantized_experts, x, logits, self.w13, self.w2, self.scheme)

    def floor_us(self, tokens: int, active_experts: float) -> float:
        flops = FLOPS_PER_SECOND_8_BIT if self.quantization.quantize_inputs else FLOPS_PER_SECOND
        return floor_us(self.shape, tokens, active_experts, self.quantization.bytes_per_weight, flops)


Layer = PlainLayer | QuantizedLayer


def random_layer(job: Job, device: torch.device | str) -> Layer:
    if job.quantization:
        return QuantizedLayer.random(job.shape, job.quantization, getattr(torch, job.dtype), device)
    return PlainLayer.random(job.shape, getattr(torch, job.dtype), device, job.packed)


def draw_logits(
    routing: ck_moe.Routing, sizes: tuple[int, int], skew: float, like: torch.Tensor
) -> tuple[torch.Tensor, int]:
    """One call's logits [tokens, experts], and how many experts they choose."""
    draw = functools.partial(normal, dtype=like.dtype, device=like.device)
    # The favourites change with each call, or their weights would stay in L2.
    drawn = draw(*sizes) + skew * draw(sizes[1])
    chosen = reference.route(drawn, routing)[1].long()
    # Lowering the losers leaves no near-tie, so every router picks the same experts whatever its precision.
    return (drawn - _LOSER_PENALTY).scatter(1, chosen, drawn.gather(1, chosen)), len(chosen.unique())


@dataclass(frozen=True)
class Workload:
    """The calls of one graph: one input, and fresh logits for each call."""

    x: torch.Tensor  # [T, H]
    logits: list[torch.Tensor]  # each [T, E]
    floor_us: float
    checked_rows: torch.Tensor
    expected: torch.Tensor  # those rows of the last call's output

    @classmethod
    def random(cls, layer: Layer, tokens: int, skew: float = 0.0) -> Workload:
        return cls.several(layer, [(tokens, skew)])[0]

    @classmethod
    def several(cls, layer: Layer, batches: Sequence[tuple[int, float]]) -> list[Workload]:
        """One for each token count and skew. The reference is slow, and passes over the weights once for all."""
        drawn = []
        for tokens, skew in batches:
            x = normal(tokens, layer.shape.hidden, dtype=layer.dtype, device=layer.device)
            count = _MANY_CALLS if tokens <= _FEW_TOKENS else _FEW_CALLS
            calls = [draw_logits(layer.routing, (tokens, layer.shape.experts), skew, x) for _ in range(count)]
            floor = layer.floor_us(tokens, mean(active for _, active in calls))
            rows = spread(tokens, min(tokens, CHECKED_ROWS), x.device)
            drawn.append((x, [logits for logits, _ in calls], floor, rows))
        inputs = torch.cat([x[rows] for x, _, _, rows in drawn])
        answers = layer.answer(inputs, torch.cat([logits[-1][rows] for _, logits, _, rows in drawn]))
        parts = answers.split([len(rows) for *_, rows in drawn])
        return [cls(*fields, expected) for fields, expected in zip(drawn, parts, strict=True)]

    def error(self, last_output: torch.Tensor) -> reference.RelativeError:
        return reference.relative_error(last_output[self.checked_rows], self.expected)
