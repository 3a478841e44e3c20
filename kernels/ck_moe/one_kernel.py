"""Experts for few tokens in one kernel, with no sort.

A block takes one expert and one slice of its intermediate width. It streams that slice of gate and up, keeps the
activation on chip, streams the matching slice of down, and writes partial outputs for `combine` to add in order.
All tokens fit in one tile, so a token's column is its index.
"""

import torch
import triton
import triton.language as tl

from ck_moe.epilogues import LayerRule, finish_down, finish_up
from ck_moe.launch import launch
from ck_moe.layout import expert_matrix, prefetch_block
from ck_moe.plans import OneKernelPlan
from ck_moe.primitives import below, dot, narrow, start_next_kernel, wait_for_inputs, widen
from ck_moe.routing import RoutingCall
from ck_moe.routing_kernel import local_expert, route_rows, store_routes
from ck_moe.streaming import accumulate, split_halves, weight_rows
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
    """Fill parts [T, top_k, slices, H]. With `routing`, `weights` and `ids` are outputs."""
    router = (routing.logits, routing.bias, routing.padding, routing.rule) if routing else (None,) * 4
    launch(
        _one_kernel,
        (min(ids.numel(), layer.experts) * parts.shape[2],),
        x.device,
        *(x, experts.w13, experts.w2, experts.w13_bias, experts.w2_bias, weights, ids, expert_map, parts, len(x)),
        *router,
        *(experts.up_layout, experts.down_layout, layer, plan, triton.next_power_of_2(layer.top_k)),
        num_warps=plan.warps,
    )


@triton.jit
def _spread(values: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Lengthen with zeros."""
    if values.shape[0] < SIZE:
        same = tl.arange(0, SIZE)[:, None] == tl.arange(0, values.shape[0])[None, :]
        values = tl.sum(tl.where(same, values[None, :], 0), 1)
    return values


@triton.jit
def _prefetch_up(
    matrix: tl.tensor, part: tl.tensor, wanted: tl.tensor, UP: tl.constexpr, PLAN: tl.constexpr
) -> None:
    ROWS: tl.constexpr = PLAN.slice * UP.halves
    prefetch_block(matrix, part * ROWS, 0, wanted, UP, ROWS, PLAN.prefetch // ROWS)


@triton.jit
def _prefetch_down(
    matrix: tl.tensor, part: tl.tensor, wanted: tl.tensor, DOWN: tl.constexpr, PLAN: tl.constexpr
) -> None:
    """Slices that share a panel each take some of its first rows."""
    if PLAN.prefetch > 0:
        DEPTH: tl.constexpr = max(PLAN.slice, DOWN.panel)
        ROWS: tl.constexpr = PLAN.prefetch // DEPTH
        k = part * PLAN.slice
        prefetch_block(matrix, k % DOWN.panel // PLAN.slice * ROWS, k, wanted, DOWN, ROWS, DEPTH)


@triton.jit
def _expert_slice(
    x: tl.tensor,
    up_matrix: tl.tensor,
    down_matrix: tl.tensor,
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
    rows, half = weight_rows(first, UP, PLAN.slice)
    inputs = x + tl.arange(0, PLAN.tokens) * UP.depth
    product = tl.zeros((PLAN.slice * UP.halves, PLAN.tokens), tl.float32)
    # Memory would idle while one pipeline drains and the other fills, so the start of down is requested early.
    TURN: tl.constexpr = max(0, UP.depth // PLAN.up_depth - PLAN.stages) * PLAN.up_depth
    for k in tl.range(0, UP.depth, PLAN.up_depth, num_stages=PLAN.stages):
        product = accumulate(product, up_matrix, rows, half, inputs, live, k, UP, UP.depth, PLAN.up_depth)
        _prefetch_down(down_matrix, part, k == TURN, DOWN, PLAN)
    gate, up = split_halves(product, UP)
    inner = first + tl.arange(0, PLAN.slice)[:, None]
    activated = finish_up(gate, up, routing_weight[None, :], up_bias, expert, inner, UP, LAYER)
    activated = narrow(activated, x.dtype.element_ty)

    for row in tl.range(0, DOWN.rows, PLAN.down_rows, num_stages=PLAN.stages):
        outputs = row + tl.arange(0, PLAN.down_rows)
        tile = DOWN.load_tile(down_matrix, outputs, 0, first, DOWN, PLAN.slice)
        partial = dot(tile, activated, tl.zeros((PLAN.down_rows, PLAN.tokens), tl.float32))
        partial = finish_down(partial, routing_weight[None, :], down_bias, part == 0, expert, outputs[:, None], DOWN, LAYER)
        inside = live[None, :] & below(outputs, DOWN.rows, PLAN.down_rows)[:, None]
        tl.store(targets[None, :] + outputs[:, None], narrow(partial, targets.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tokens"])
def _one_kernel(
    x: tl.tensor,
    w13: tl.tensor,
    w2: tl.tensor,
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
    TOP_K_BLOCK: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = (UP.rows + PLAN.slice - 1) // PLAN.slice
    owner, part = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES
    # With this many slots nearly every expert has work, so its weights need not wait for the routing.
    early = tokens * LAYER.top_k >= 2 * LAYER.global_experts
    _prefetch_up(expert_matrix(w13, owner, UP), part, early, UP, PLAN)
    wait_for_inputs()
    start_next_kernel()

    token = tl.arange(0, PLAN.tokens if ROUTING is None else PLAN.routed_tokens)
    choice = tl.arange(0, TOP_K_BLOCK)[None, :]
    slot = token[:, None] * LAYER.top_k + choice
    real = (token < tokens)[:, None] & (choice < LAYER.top_k)
    if ROUTING is None:
        weights, ids = widen(tl.load(routed_weights + slot, real, 0.0)), tl.load(routed_ids + slot, real, -1)
    else:
        weights, ids = route_rows(logits, selection_bias, padding, token, tokens, ROUTING)
        store_routes(routed_weights, routed_ids, weights, ids, token, tl.where(tl.program_id(0) == 0, tokens, 0), LAYER.top_k)
    ids = local_expert(ids, expert_map, LAYER.global_experts, LAYER.experts)

    # `owner` counts experts, or slots when those are fewer; then an expert's first slot does its work.
    by_slot = tokens * LAYER.top_k < LAYER.experts
    expert = tl.where(by_slot, tl.max(tl.where(real & (slot == owner), ids, -1)), owner)
    mine = (ids == expert) & (expert >= 0)
    repeats = tl.sum(mine.to(tl.int32), 1)  # 0 or 1, unless the caller's ids name an expert twice for one token
    passes = tl.max(repeats + tl.sum(tl.where(by_slot & mine & (slot < owner), 64, 0), 1))
    passes = tl.where(passes < 64, passes, 0)
    up_matrix, down_matrix = expert_matrix(w13, expert, UP), expert_matrix(w2, expert, DOWN)
    _prefetch_up(up_matrix, part, (passes > 0) & ~early, UP, PLAN)

    for _ in tl.range(passes, num_stages=1):
        taken = tl.min(tl.where(mine, choice, TOP_K_BLOCK), 1)
        routing_weight = _spread(tl.sum(tl.where(choice == taken[:, None], weights, 0.0), 1), PLAN.tokens)
        mine &= choice != taken[:, None]
        position = _spread(tl.where(taken < TOP_K_BLOCK, token * LAYER.top_k + taken + 1, 0), PLAN.tokens) - 1
        targets = parts + (position * SLICES + part).to(tl.int64) * DOWN.rows
        _expert_slice(
            x, up_matrix, down_matrix, up_bias, down_bias, targets, position >= 0, routing_weight, expert, part,
            UP, DOWN, LAYER, PLAN,
        )  # fmt: skip
