"""What follows each of an expert's GEMMs, on any path. Indices and routing weights come ready to broadcast."""

from dataclasses import dataclass

import triton
import triton.language as tl

from ck_moe.activation import Activation, activate
from ck_moe.constants import CompileTime
from ck_moe.primitives import widen


@dataclass(frozen=True)
class LayerRule(CompileTime):
    """The compile-time facts of one call that every expert kernel shares."""

    experts: int
    global_experts: int
    top_k: int
    activation: Activation
    weight_on_input: bool


@triton.jit
def _bias(bias: tl.tensor, expert: tl.tensor, outputs: tl.tensor, W: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    return widen(tl.load(bias + (expert * W.halves + HALF) * W.rows + outputs, outputs < W.rows, 0.0))


@triton.jit
def finish_up(
    gate: tl.tensor,
    up: tl.tensor,
    routing_weight: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    outputs: tl.tensor,
    W: tl.constexpr,
    LAYER: tl.constexpr,
) -> tl.tensor:
    if LAYER.weight_on_input:
        gate *= routing_weight
        up *= routing_weight
    if bias is not None:
        gate += _bias(bias, expert, outputs, W, 0)
        if W.gated:
            up += _bias(bias, expert, outputs, W, 1)
    return activate(gate, up, LAYER.activation)


@triton.jit
def finish_down(
    product: tl.tensor,
    routing_weight: tl.tensor,
    bias: tl.tensor,
    adds_bias: tl.tensor,
    expert: tl.tensor,
    outputs: tl.tensor,
    W: tl.constexpr,
    LAYER: tl.constexpr,
) -> tl.tensor:
    if bias is not None:
        product += tl.where(adds_bias, _bias(bias, expert, outputs, W, 0), 0.0)
    return product if LAYER.weight_on_input else product * routing_weight
