"""Experts for few tokens in one kernel, with no sort.

A block takes one expert and one slice of its intermediate width. It streams that slice of gate and up, keeps the
activation on chip, streams the matching slice of down, and writes partial outputs for `combine` to add in order.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ck_moe import one_kernel_hopper
from ck_moe.assignment import block_position, find_expert, read_routes, read_weights, slice_count, take_slots
from ck_moe.epilogues import LayerRule, finish_down, finish_up, load_biases, store_results
from ck_moe.launch import launch
from ck_moe.packed import swap_columns
from ck_moe.plans import OneKernelPlan
from ck_moe.primitives import below, narrow, start_next_kernel, wait_for_inputs
from ck_moe.quantize import smooth
from ck_moe.routing import RoutingCall
from ck_moe.slice_rings import describe_operands
from ck_moe.streaming import accumulate, gate_and_up, multiply, weight_rows
from ck_moe.weights import Experts


def run_one_kernel(
    x: torch.Tensor,
    experts: Experts,
    weights: torch.Tensor,
    ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    routing: RoutingCall | None,
    parts: torch.Tensor,
    layer: LayerRule,
    plan: OneKernelPlan,
) -> None:
    """Fill parts [T, top_k, slices, H]. With `routing`, `ids` is an output and `weights` is unused."""
    router = (routing.logits, routing.bias, routing.padding, routing.rule) if routing else (None,) * 4
    blocks = routing.rule.experts_block if routing else 1, triton.next_power_of_2(layer.top_k)
    sources: tuple[Any, ...]
    kernel, sources = _one_kernel, (x, experts.w13, experts.w13_scales, experts.w13_smoothing)
    sources += experts.w2, experts.w2_scales, experts.w2_smoothing
    options = {}
    if plan.pipeline == "hopper":
        options = one_kernel_hopper.options(plan, experts.problem(layer.top_k))
        kernel = one_kernel_hopper.one_kernel
        sources = *describe_operands(x, experts, plan), experts.w13
    launch(
        kernel,
        (min(ids.numel(), layer.experts) * parts.shape[2],),
        x.device,
        *sources,
        *(experts.w13_bias, experts.w2_bias, weights, ids, expert_map, parts, len(x)),
        *router,
        *(experts.up_layout, experts.down_layout, layer, plan, *blocks),
        num_warps=plan.warps,
        **options,
    )


@triton.jit
def _expert_slice(
    x: tl.tensor,
    up_matrices: tl.tuple,
    down_matrices: tl.tuple,
    up_bias: tl.tensor,
    down_bias: tl.tensor,
    targets: tl.tensor,
    live: tl.tensor,
    routing_weight: tl.tensor,
    expert: tl.tensor,
    part: tl.tensor,
    UP: tl.constexpr,
    DOWN: tl.constexpr,
    LAYER: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    first = part * PLAN.slice
    lines = weight_rows(first, UP, PLAN.slice)
    token = tl.arange(0, PLAN.tokens)
    product = tl.zeros((PLAN.slice * UP.halves, PLAN.tokens), tl.float32)
    for k in tl.range(0, UP.depth, PLAN.up_depth, num_stages=PLAN.up_stages):
        product = accumulate(
            product, up_matrices, expert, lines, (x, None, token, live), k, UP, UP.depth, PLAN.up_depth
        )
    gate, up = gate_and_up(product, UP)
    inner = first + tl.arange(0, PLAN.slice)[:, None]
    activated = finish_up(gate, up, routing_weight[None, :], load_biases(up_bias, expert, inner, True, UP), UP, LAYER)
    if UP.feeds_strips:
        activated = swap_columns(activated.T).T
    activated = narrow(smooth(activated, down_matrices[2], expert, inner, UP.rows), x.dtype.element_ty)

    for row in tl.range(0, DOWN.rows, PLAN.down_rows, num_stages=PLAN.down_stages):
        outputs = row + tl.arange(0, PLAN.down_rows)
        partial = tl.zeros((PLAN.down_rows, PLAN.tokens), tl.float32)
        partial = multiply(partial, down_matrices, expert, (outputs, 0), activated, first, DOWN)
        biases = load_biases(down_bias, expert, outputs[:, None], part == 0, DOWN)
        partial = finish_down(partial, routing_weight[None, :], biases, DOWN, LAYER)
        inside = live[None, :] & below(outputs, DOWN.rows, PLAN.down_rows)[:, None]
        store_results(targets[None, :] + outputs[:, None], partial, inside, KEEP=True)


@triton.jit(do_not_specialize=["tokens"])
def _one_kernel(
    x: tl.tensor,
    w13: tl.tensor,
    up_scales: tl.tensor,
    up_smoothing: tl.tensor,
    w2: tl.tensor,
    down_scales: tl.tensor,
    down_smoothing: tl.tensor,
    up_bias: tl.tensor,
    down_bias: tl.tensor,
    routed_weights: tl.tensor,
    routed_ids: tl.tensor,
    expert_map: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    logits: tl.tensor,
    selection_bias: tl.tensor,
    padding: tl.tensor,
    ROUTING: tl.constexpr,
    UP: tl.constexpr,
    DOWN: tl.constexpr,
    LAYER: tl.constexpr,
    PLAN: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TOP_K_BLOCK: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = slice_count(UP.rows, PLAN.slice)
    owner, part = block_position(UP, PLAN)
    wait_for_inputs()
    start_next_kernel()

    routes, router = (routed_weights, routed_ids), (logits, selection_bias, padding)
    token = tl.arange(0, PLAN.tokens if ROUTING is None else PLAN.routed_tokens)[:, None]
    column, place = tl.arange(0, EXPERTS_BLOCK)[None, :], tl.arange(0, TOP_K_BLOCK)[None, :]
    choice = read_routes(routes, router, token, column, place, tokens, ROUTING, LAYER)
    expert, mine, passes = find_expert(choice[0], expert_map, owner, token, place, tokens, LAYER)
    weights = read_weights(routes, router, choice, token, place, tokens, ROUTING, LAYER)
    up, down = (w13, up_scales, up_smoothing), (w2, down_scales, down_smoothing)
    for _ in tl.range(passes, num_stages=1):
        slot, routing_weight, mine = take_slots(mine, weights, token, place, tl.arange(0, PLAN.tokens), LAYER)
        targets = parts + (slot * SLICES + part).to(tl.int64) * DOWN.rows
        _expert_slice(
            x, up, down, up_bias, down_bias, targets, slot >= 0, routing_weight, expert, part, UP, DOWN, LAYER, PLAN
        )
