"""Experts for very few tokens on Hopper, as two launches of matrix-vector products, with no sort and no combine.

A block of the first takes one slot and a few rows of gate and up. A block of the second takes one token and a few rows
of the output, and sums over all that token's experts. So every multiprocessor has work, however narrow the experts.
"""

from typing import Any, NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ck_moe.epilogues import LayerRule, finish_down, finish_up, load_biases
from ck_moe.launch import keeping_loads_in_flight, launch
from ck_moe.plans import VectorPlan
from ck_moe.primitives import start_next_kernel, wait_for_inputs, widen
from ck_moe.routing import RoutingCall
from ck_moe.routing_kernel import choose_experts, local_expert, weigh
from ck_moe.streaming import gate_and_up
from ck_moe.vector_product import (
    Operands,
    all_but_last_step,
    by_chunk,
    count_along,
    load_weights,
    multiply_step,
    product_layout,
    row_outputs,
)
from ck_moe.vector_step import Step
from ck_moe.weights import Experts


class _Routes(NamedTuple):
    """Where there are logits, the weights and ids are not read."""

    weights: Any
    ids: Any
    expert_map: Any
    logits: Any
    bias: Any
    padding: Any


def run_vectors(
    x: torch.Tensor,
    experts: Experts,
    routes: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None],
    routing: RoutingCall | None,
    activated: torch.Tensor,
    out: torch.Tensor,
    layer: LayerRule,
    plan: VectorPlan,
) -> None:
    """`activated` [T, top_k, I] is scratch. `routes` are the weights, the ids, and the expert map."""
    *router, rule = (routing.logits, routing.bias, routing.padding, routing.rule) if routing else (None,) * 4
    shared = _Routes(*routes, *router), rule, layer
    up, down = Step.both(plan, experts.problem(layer.top_k))
    # Slots that share an expert run side by side, and meet in L2.
    for kernel, sharers, operands, layout, step in (
        (_up_kernel, (layer.top_k, len(x)), (x, *experts.up[:3], activated), experts.up_layout, up),
        (_down_kernel, (len(x),), (activated, *experts.down[:3], out), experts.down_layout, down),
    ):
        grid = *sharers, triton.cdiv(layout.held_rows, step.rows)
        launch(kernel, grid, x.device, *operands, *shared, layout, step, **keeping_loads_in_flight(step.warps))


@gluon.jit
def _choose(routes: _Routes, token: gl.tensor, rank: gl.tensor, ROUTING: gl.constexpr, STEP: gl.constexpr) -> gl.tuple:
    """The id at `rank` or, if that is None, all of them; then their weights. Each warp routes for itself."""
    RUN: gl.constexpr = min(8, ROUTING.experts_block // 32) if ROUTING.groups == 1 else 1
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, RUN], [1, 32], [STEP.warps, 1], [1, 0])
    router, row = (routes.logits, routes.bias, routes.padding), token + count_along(1, 0, 2, LAYOUT)
    place = count_along(ROUTING.top_k_block, 1, 2, LAYOUT) if rank is None else row * 0 + rank
    column = count_along(ROUTING.experts_block, 1, 2, LAYOUT)
    choice = choose_experts(router, row, column, place, token + 1, ROUTING, None if rank is None else rank + 1)
    return gl.max(choice[0], 0), gl.sum(weigh(router, row, choice, ROUTING), 0)


@gluon.jit
def _read_routes(
    routes: _Routes, token: gl.tensor, rank: gl.tensor, ROUTING: gl.constexpr, LAYER: gl.constexpr, STEP: gl.constexpr
) -> gl.tuple:
    """The local experts and the routing weights at a tensor of ranks."""
    if ROUTING is None:
        slot, real = token * LAYER.top_k + rank, rank < LAYER.top_k
        ids, weights = gl.load(routes.ids + slot, real, -1), widen(gl.load(routes.weights + slot, real, 0.0))
    else:
        ids, weights = _choose(routes, token, None, ROUTING, STEP)
        ids, weights = gl.gather(ids, rank, 0), gl.gather(weights, rank, 0)
    return local_expert(ids, routes.expert_map, LAYER.global_experts, LAYER.experts), weights


@gluon.jit
def _store_column(out: gl.tensor, values: gl.tensor, outputs: gl.tensor, W: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = values.type.layout
    column = count_along(8, 1, 2, LAYOUT)
    gl.store(out + outputs + column, values.to(out.dtype.element_ty), (outputs < W.rows) & (column == 0))


@gluon.jit
def _up_kernel(
    x: gl.tensor,
    weights: gl.tensor,
    scales: gl.tensor,
    bias: gl.tensor,
    activated: gl.tensor,
    routes: _Routes,
    ROUTING: gl.constexpr,
    LAYER: gl.constexpr,
    W: gl.constexpr,
    STEP: gl.constexpr,
) -> None:
    OUTPUTS: gl.constexpr = STEP.rows // W.halves
    MMA: gl.constexpr = product_layout(STEP.warps)
    RESULTS: gl.constexpr = gate_and_up(gl.zeros((STEP.rows, 8), gl.float32, gl.SliceLayout(0, MMA)), W)[0].type.layout
    rank, token, first = gl.program_id(0), gl.program_id(1), gl.program_id(2) * OUTPUTS
    wait_for_inputs()
    start_next_kernel()
    if ROUTING is None or LAYER.weight_on_input:
        ranks = gl.full([1], rank, gl.int32, gl.BlockedLayout([1], [32], [STEP.warps], [0]))
        experts, routing_weights = _read_routes(routes, token, ranks, ROUTING, LAYER, STEP)
        expert, routing_weight = gl.max(experts, 0), gl.sum(routing_weights, 0)
    else:  # The later choices need not be made.
        chosen = gl.max(_choose(routes, token, rank, ROUTING, STEP)[0], 0)
        expert, routing_weight = local_expert(chosen, routes.expert_map, LAYER.global_experts, LAYER.experts), 1.0
    if expert >= 0:
        operands = Operands(weights, scales, x + token * W.depth, expert, first)
        first_weights = load_weights(operands, gl.to_tensor(0), W, STEP)
        outputs = row_outputs(first, count_along(OUTPUTS, 0, 2, RESULTS), W)
        biases = load_biases(bias, expert, outputs, True, W)
        product, last = all_but_last_step(operands, first_weights, W, STEP)
        gate, up = gate_and_up(gl.sum(multiply_step(product, last, W, STEP), 0), W)
        result = finish_up(gate, up, routing_weight, biases, W, LAYER)
        _store_column(activated + (token * LAYER.top_k + rank) * W.rows, result, outputs, W)


@gluon.jit
def _down_kernel(
    activated: gl.tensor,
    weights: gl.tensor,
    scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    routes: _Routes,
    ROUTING: gl.constexpr,
    LAYER: gl.constexpr,
    W: gl.constexpr,
    STEP: gl.constexpr,
) -> None:
    MMA: gl.constexpr = product_layout(STEP.warps)
    token, first = gl.program_id(0), gl.program_id(1) * STEP.rows
    chunk = gl.arange(0, STEP.chunks, gl.SliceLayout(1, gl.SliceLayout(2, MMA)))
    # Up lets this kernel start once its own inputs are ready, so only the activations need the wait.
    experts, routing_weights = _read_routes(routes, token, chunk % STEP.ranks, ROUTING, LAYER, STEP)
    operands = Operands(weights, scales, activated + token * LAYER.top_k * W.depth, experts, first)
    first_weights = load_weights(operands, gl.to_tensor(0), W, STEP)
    expert, outputs = by_chunk(experts, 3, MMA), row_outputs(first, count_along(STEP.rows, 1, 3, MMA), W)
    biases = load_biases(bias, expert, outputs, (expert >= 0) & by_chunk(chunk < STEP.ranks, 3, MMA), W)
    wait_for_inputs()
    product, last = all_but_last_step(operands, first_weights, W, STEP)
    start_next_kernel()  # any sooner, and its blocks crowd onto the multiprocessors that have room
    parts = finish_down(multiply_step(product, last, W, STEP), by_chunk(routing_weights, 3, MMA), biases, W, LAYER)
    total = gl.sum(gl.where(expert >= 0, parts, 0.0), 0)
    outputs = row_outputs(first, count_along(STEP.rows, 0, 2, gl.SliceLayout(0, MMA)), W)
    _store_column(out + token * W.rows, total, outputs, W)
