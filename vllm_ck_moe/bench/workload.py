"""Random weights and inputs for a shape, with the right answer and the floor. Imports no vLLM."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import mean

import torch

import ck_moe
from ck_moe import reference
from ck_moe_weights import MoEShape

# What an H100 SXM sustains: reads from memory, and 16-bit matrix arithmetic.
BYTES_PER_SECOND = 3.1e12
FLOPS_PER_SECOND = 790e12

CHECKED_ROWS = 64
_WEIGHT_SPREAD = 0.02
_LOSER_PENALTY = 8.0
_COLD_BYTES = 800e6  # Many times any L2 cache.
_FEW_TOKENS, _MANY_CALLS, _FEW_CALLS = 256, 24, 4


def activation_of(shape: MoEShape) -> ck_moe.Activation:
    return ck_moe.Activation.named(shape.activation, shape.limit, shape.alpha, shape.beta, shape.gate_cap, shape.up_cap)


def routing_of(shape: MoEShape, device: torch.device | str) -> ck_moe.Routing:
    return ck_moe.Routing(
        shape.top_k,
        scoring=shape.scoring,
        renormalize=shape.renormalize,
        bias=0.01 * torch.randn(shape.experts, dtype=torch.float32, device=device) if shape.selection_bias else None,
        num_groups=shape.num_groups,
        top_groups=shape.top_groups,
    )


def cold_copies(shape: MoEShape, bytes_per_weight: float = 2) -> int:
    """How many layers a graph must cycle through for no call to find its weights in L2."""
    layer_bytes = shape.experts * shape.weights_per_expert * bytes_per_weight
    return max(1, min(_MANY_CALLS, round(_COLD_BYTES / layer_bytes)))


def floor_us(shape: MoEShape, tokens: int, active_experts: float, bytes_per_weight: float = 2) -> float:
    """The longer of moving the active experts, the input and the output, and of doing the arithmetic."""
    moved = active_experts * shape.weights_per_expert * bytes_per_weight + 4 * tokens * shape.hidden
    flops = 2 * tokens * shape.top_k * shape.weights_per_expert
    return 1e6 * max(moved / BYTES_PER_SECOND, flops / FLOPS_PER_SECOND)


@dataclass(frozen=True)
class PlainLayer:
    """A layer's unshuffled weights, gate rows first."""

    shape: MoEShape
    routing: ck_moe.Routing
    w13: torch.Tensor
    w2: torch.Tensor
    w13_bias: torch.Tensor | None
    w2_bias: torch.Tensor | None

    @classmethod
    def random(cls, shape: MoEShape, dtype: torch.dtype, device: torch.device | str) -> PlainLayer:
        def draw(*sizes: int) -> torch.Tensor:
            return torch.empty(shape.experts, *sizes, dtype=dtype, device=device).normal_(std=_WEIGHT_SPREAD)

        rows = shape.intermediate * (2 if shape.gated else 1)
        biases = (draw(rows), draw(shape.hidden)) if shape.expert_bias else (None, None)
        matrices = draw(rows, shape.hidden), draw(shape.hidden, shape.intermediate)
        return cls(shape, routing_of(shape, device), *matrices, *biases)

    def answer(self, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        weights, ids = reference.route(logits, self.routing)
        return reference.fused_experts(
            x,
            self.w13,
            self.w2,
            activation_of(self.shape),
            weights,
            ids,
            w13_bias=self.w13_bias,
            w2_bias=self.w2_bias,
            weight_on_input=self.shape.weight_on_input,
        )


@dataclass(frozen=True)
class Workload:
    """The calls of one graph: one input, and fresh logits for each call."""

    x: torch.Tensor  # [T, H]
    logits: list[torch.Tensor]  # each [T, E]
    floor_us: float
    checked_rows: torch.Tensor
    expected: torch.Tensor  # those rows of the last call's output

    @classmethod
    def random(cls, layer: PlainLayer, tokens: int, skew: float = 0.0) -> Workload:
        like, experts = layer.w13, layer.shape.experts
        x = like.new_empty(tokens, layer.shape.hidden).normal_()
        logits, active = [], []
        for _ in range(_MANY_CALLS if tokens <= _FEW_TOKENS else _FEW_CALLS):
            # The favourites change with each call, or their weights would stay in L2.
            drawn = like.new_empty(tokens, experts).normal_() + skew * like.new_empty(experts).normal_()
            chosen = reference.route(drawn, layer.routing)[1].long()
            # Lowering the losers leaves no near-tie, so every router picks the same experts whatever its precision.
            logits.append((drawn - _LOSER_PENALTY).scatter(1, chosen, drawn.gather(1, chosen)))
            active.append(len(chosen.unique()))
        rows = torch.linspace(0, tokens - 1, min(tokens, CHECKED_ROWS), device=x.device).round().long()
        floor = floor_us(layer.shape, tokens, mean(active), like.element_size())
        return cls(x, logits, floor, rows, layer.answer(x[rows], logits[-1][rows]))

    def error(self, last_output: torch.Tensor) -> reference.RelativeError:
        return reference.relative_error(last_output[self.checked_rows], self.expected)
