"""The one-kernel form on Hopper, in Gluon. It computes what `one_kernel._one_kernel` does.

TMA fills two rings of shared memory, one for each GEMM, the moment the expert is known, so memory never idles between
them. Partial outputs go from the accumulators straight to memory, and so stay in the weights' stored row order.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ck_moe.assignment import block_position, find_expert, read_routes, read_weights, slice_count, take_slots
from ck_moe.epilogues import finish_down, finish_up, load_biases, prefetch_bias, store_results
from ck_moe.hopper import allocate_barriers, allocate_blocks, sync_warps
from ck_moe.layout import expert_matrix, prefetch_rows, swap_digits
from ck_moe.limits import shared_memory
from ck_moe.packed import swap_columns
from ck_moe.plans import OneKernelPlan, Problem
from ck_moe.primitives import below, start_next_kernel, wait_for_inputs
from ck_moe.slice_rings import SliceRing, feed, fill, multiply_step, step_count, total, zeros
from ck_moe.streaming import gate_and_up


class _Gemm(NamedTuple):
    ring: SliceRing
    bias: Any
    out: Any  # up's is the activations in shared memory, and down's the partial outputs


class _Routed(NamedTuple):
    """What the routing leaves for `read_weights` and `take_slots`."""

    routes: Any
    router: Any
    choice: Any
    mine: Any
    token: Any
    place: Any
    tokens: Any


def options(plan: OneKernelPlan, problem: Problem) -> dict[str, int]:
    """Few enough registers for as many blocks as shared memory holds."""
    blocks = min(16 // plan.warps, max(1, problem.device.shared_memory // shared_memory(plan, problem)))
    return {"maxnreg": min(128, 2048 // (blocks * (plan.warps + 4)) // 8 * 8)} if plan.feeders else {}


@gluon.jit
def _activate(
    product: gl.tensor,
    routing_weight: gl.tensor,
    bias: gl.tensor,
    work: gl.tuple,
    UP: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
) -> gl.tensor:
    """From stored rows [halves * slice, tokens] to activations [tokens, slice] in the order that down reads."""
    if UP.packed:
        gate, up = gate_and_up(product, UP)
        gate, up = gate.permute(1, 0), up.permute(1, 0)
    else:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4, 2], [4, 8, 1], [PLAN.warps, 1, 1], [2, 1, 0])
        digits = product.reshape(PLAN.slice // 32, UP.halves, 4, 4, 2, PLAN.tokens).permute(5, 0, 3, 2, 4, 1)
        halves = gl.convert_layout(digits.reshape(PLAN.tokens, PLAN.slice, UP.halves), LAYOUT)
        if UP.gated:
            gate, up = gl.split(halves)
        else:
            gate = gl.sum(halves, 2)
            up = gate
    routing_weight = gl.convert_layout(routing_weight, gl.SliceLayout(1, gate.type.layout))[:, None]
    inner = work[1] * PLAN.slice + gl.arange(0, PLAN.slice, gl.SliceLayout(0, gate.type.layout))[None, :]
    activated = finish_up(gate, up, routing_weight, load_biases(bias, work[0], inner, True, UP), UP, LAYER)
    return swap_columns(activated) if UP.feeds_strips else activated


@gluon.jit
def _multiply_up(ring: SliceRing, work: gl.tuple, turn: gl.tensor, UP: gl.constexpr, PLAN: gl.constexpr) -> gl.tensor:
    product, steps = zeros(PLAN.slice * UP.halves, PLAN.up_depth, UP, PLAN), step_count(UP, PLAN, True)
    for step in range(turn * steps, (turn + 1) * steps):
        product = multiply_step(product, ring, step, work, None, UP, PLAN)
    return total(product, UP)


@gluon.jit
def _multiply_down(
    down: _Gemm,
    work: gl.tuple,
    turn: gl.tensor,
    activated: gl.shared_memory_descriptor,
    slot: gl.tensor,
    routing_weight: gl.tensor,
    DOWN: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    SLICES: gl.constexpr = slice_count(DOWN.depth, PLAN.slice)
    expert, part, steps = work[0], work[1], step_count(DOWN, PLAN, False)
    targets = down.out + (slot * SLICES + part).to(gl.int64)[None, :] * DOWN.rows
    line = gl.arange(0, PLAN.down_rows, gl.SliceLayout(1, slot.type.layout.parent))[:, None]
    for index in range(steps):
        product, first = zeros(PLAN.down_rows, PLAN.slice, DOWN, PLAN), index * PLAN.down_rows
        outputs = first + (line if DOWN.packed else swap_digits(line))
        biases = load_biases(down.bias, expert, outputs, index % SLICES == part, DOWN)  # the slices take turns
        product = total(multiply_step(product, down.ring, turn * steps + index, work, activated, DOWN, PLAN), DOWN)
        partial = finish_down(product, routing_weight[None, :], biases, DOWN, LAYER)
        inside = (slot >= 0)[None, :] & below(first + line, DOWN.rows, PLAN.down_rows)
        store_results(targets + first + line, partial, inside, KEEP=True)


@gluon.jit
def _compute(
    up: _Gemm,
    down: _Gemm,
    routed: _Routed,
    work: gl.tuple,
    ROUTING: gl.constexpr,
    UP: gl.constexpr,
    DOWN: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    expert, part, passes = work
    mine, token, place = routed.mine, routed.token, routed.place
    prefetch_bias(up.bias, expert, (part == 0) & (passes > 0), UP)
    prefetch_bias(down.bias, expert, (part == 0) & (passes > 0), DOWN)
    weights = read_weights(routed.routes, routed.router, routed.choice, token, place, routed.tokens, ROUTING, LAYER)
    PARTIAL: gl.constexpr = total(zeros(PLAN.down_rows, PLAN.slice, DOWN, PLAN), DOWN).type.layout
    for turn in range(passes):
        tile = gl.arange(0, PLAN.tokens, gl.SliceLayout(0, PARTIAL))
        slot, routing_weight, mine = take_slots(mine, weights, token, place, tile, LAYER)
        product = _multiply_up(up.ring, work, turn, UP, PLAN)
        up.out.store(_activate(product, routing_weight, up.bias, work, UP, LAYER, PLAN).to(up.out.dtype))
        hopper.fence_async_shared()
        sync_warps()
        _multiply_down(down, work, turn, up.out, slot, routing_weight, DOWN, LAYER, PLAN)


@gluon.jit(do_not_specialize=["tokens"])
def one_kernel(
    x: tma.tensor_descriptor,
    up_blocks: tma.tensor_descriptor,
    up_scales: tma.tensor_descriptor,
    down_blocks: tma.tensor_descriptor,
    down_scales: tma.tensor_descriptor,
    w13: gl.tensor,
    up_bias: gl.tensor,
    down_bias: gl.tensor,
    routed_weights: gl.tensor,
    routed_ids: gl.tensor,
    expert_map: gl.tensor,
    parts: gl.tensor,
    tokens: gl.tensor,
    logits: gl.tensor,
    selection_bias: gl.tensor,
    padding: gl.tensor,
    ROUTING: gl.constexpr,
    UP: gl.constexpr,
    DOWN: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
    EXPERTS_BLOCK: gl.constexpr,
    TOP_K_BLOCK: gl.constexpr,
) -> None:
    UP_BLOCKS: gl.constexpr = PLAN.up_stages * PLAN.up_depth // x.block_type.shape[1]
    DOWN_BLOCKS: gl.constexpr = PLAN.down_stages * (1 if DOWN.packed else (PLAN.slice + 63) // 64)
    # A warp for each token's logits; ready-made ids are few enough for every warp to hold 16 tokens' worth.
    ROUTES: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2] if ROUTING is None else [1, 32], [PLAN.warps, 1], [1, 0])
    up_ring = SliceRing(
        allocate_barriers(2 * PLAN.up_stages, 1),
        up_blocks,
        allocate_blocks(up_blocks, UP_BLOCKS * UP.planes),
        up_scales,
        allocate_blocks(up_scales, UP_BLOCKS) if UP.packed else up_scales,
        x,
        allocate_blocks(x, UP_BLOCKS),
    )
    down_ring = SliceRing(
        allocate_barriers(2 * PLAN.down_stages, 1),
        down_blocks,
        allocate_blocks(down_blocks, DOWN_BLOCKS * DOWN.planes),
        down_scales,
        allocate_blocks(down_scales, DOWN_BLOCKS) if DOWN.packed else down_scales,
        None,
        None,
    )
    ACTIVATED: gl.constexpr = gl.NVMMASharedLayout(min(128, 2 * PLAN.slice), 16, 2)
    activated = gl.allocate_shared_memory(x.dtype, [PLAN.tokens, PLAN.slice], ACTIVATED)
    hopper.fence_async_shared()
    sync_warps()
    owner, part = block_position(UP, PLAN)
    # With this many slots nearly every expert has work, so its weights need not wait for the routing.
    ROWS: gl.constexpr = PLAN.slice * UP.halves
    likely = tokens * LAYER.top_k >= 2 * LAYER.global_experts
    prefetch_rows(expert_matrix(w13, owner, UP), part * ROWS, likely, UP, ROWS, PLAN.prefetch)
    wait_for_inputs()
    start_next_kernel()

    routes, router = (routed_weights, routed_ids), (logits, selection_bias, padding)
    token = gl.arange(0, PLAN.tokens if ROUTING is None else PLAN.routed_tokens, gl.SliceLayout(1, ROUTES))[:, None]
    column = gl.arange(0, EXPERTS_BLOCK, gl.SliceLayout(0, ROUTES))[None, :]
    place = gl.arange(0, TOP_K_BLOCK, gl.SliceLayout(0, ROUTES))[None, :]
    choice = read_routes(routes, router, token, column, place, tokens, ROUTING, LAYER)
    expert, mine, passes = find_expert(choice[0], expert_map, owner, token, place, tokens, LAYER)
    work = expert, part, passes
    up, down = _Gemm(up_ring, up_bias, activated), _Gemm(down_ring, down_bias, parts)
    routed = _Routed(routes, router, choice, mine, token, place, tokens)
    if PLAN.feeders:
        sync_warps()  # Triton passes the feeders their arguments where slower warps may still be reading the routing
        gl.warp_specialize(
            [
                (_compute, (up, down, routed, work, ROUTING, UP, DOWN, LAYER, PLAN)),
                (feed, (up_ring, work, UP, PLAN, gl.constexpr(True))),
                (feed, (down_ring, work, DOWN, PLAN, gl.constexpr(False))),
            ],
            [1, 1],
            [32, 32],
        )
    else:
        fill(up_ring, work, UP, PLAN, True)
        fill(down_ring, work, DOWN, PLAN, False)
        _compute(up, down, routed, work, ROUTING, UP, DOWN, LAYER, PLAN)
