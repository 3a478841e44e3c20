"""What follows each of an expert's GEMMs, on any path. Indices and routing weights come ready to broadcast."""

from dataclasses import dataclass

import triton
import triton.language as tl

from ck_moe.activation import Activation, activate
from ck_moe.constants import CompileTime
from ck_moe.primitives import narrow, prefetch, widen


@dataclass(frozen=True)
class LayerRule(CompileTime):
    """The compile-time facts of one call that every expert kernel shares."""

    experts: int
    global_experts: int
    top_k: int
    activation: Activation
    weight_on_input: bool


@triton.jit
def load_routing_weights(weights: tl.tensor, place: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Only one kernel of a call is given them."""
    return 1.0 if weights is None else widen(tl.load(weights + place, live, 0.0))


@triton.jit
def prefetch_bias(bias: tl.tensor, expert: tl.tensor, wanted: tl.tensor, W: tl.constexpr) -> None:
    if bias is not None and W.rows % 8 == 0:
        BYTES: tl.constexpr = W.halves * W.rows * bias.dtype.element_ty.primitive_bitwidth // 8
        prefetch(bias + expert * W.halves * W.rows, tl.where(wanted, BYTES, 0))


@triton.jit
def load_biases(bias: tl.tensor, expert: tl.tensor, outputs: tl.tensor, wanted: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """One for each half, or none. A kernel with registers to spare asks before it multiplies."""
    biases: tl.tuple = ()
    if bias is not None:
        for half in tl.static_range(W.halves):
            biases += (tl.load(bias + (expert * W.halves + half) * W.rows + outputs, (outputs < W.rows) & wanted, 0.0),)
    return biases


@triton.jit
def finish_up(
    gate: tl.tensor, up: tl.tensor, routing_weight: tl.tensor, biases: tl.tuple, W: tl.constexpr, LAYER: tl.constexpr
) -> tl.tensor:
    gate, up = gate * W.gain, up * W.gain
    if LAYER.weight_on_input:
        gate *= routing_weight
        up *= routing_weight
    if len(biases) > 0:
        gate += widen(biases[0])
        up += widen(biases[W.halves - 1])
    return activate(gate, up, LAYER.activation)


@triton.jit
def finish_down(
    product: tl.tensor, routing_weight: tl.tensor, biases: tl.tuple, W: tl.constexpr, LAYER: tl.constexpr
) -> tl.tensor:
    product *= W.gain
    if len(biases) > 0:
        product += widen(biases[0])
    return product if LAYER.weight_on_input else product * routing_weight


@triton.jit
def store_results(targets: tl.tensor, values: tl.tensor, inside: tl.tensor, KEEP: tl.constexpr) -> None:
    """With KEEP, the weights that stream through L2 do not push them out before `combine` reads them."""
    if values.dtype == tl.float32:
        values = narrow(values, targets.dtype.element_ty)
    tl.store(targets, values, inside, eviction_policy="evict_last" if KEEP else "")
