"""The one-kernel form for 16-bit weights on Hopper, in Gluon. It computes what `one_kernel._one_kernel` does.

TMA fills two rings of shared memory, one for each GEMM, the moment the expert is known, so memory never idles between
them. Partial outputs go from the accumulators straight to memory, and so stay in the weights' stored row order.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ck_moe.assignment import block_position, find_expert, read_routes, read_weights, take_slots
from ck_moe.epilogues import finish_down, finish_up
from ck_moe.hopper import allocate_barriers, allocate_blocks, describe_rows, load_weights, sync_warps
from ck_moe.layout import PANEL, expert_matrix, prefetch_rows, swap_digits
from ck_moe.plans import OneKernelPlan
from ck_moe.primitives import below, start_next_kernel, wait_for_inputs
from ck_moe.weights import Experts


def describe_operands(x: torch.Tensor, experts: Experts, plan: OneKernelPlan) -> tuple[TensorDescriptor, ...]:
    return (
        describe_rows(x, plan.tokens, PANEL),
        describe_rows(experts.w13, plan.slice * experts.up_layout.halves, PANEL),
        describe_rows(experts.w2, plan.down_rows, min(plan.slice, PANEL)),
    )


@gluon.jit
def _request_up(
    ring: gl.tuple, step: gl.tensor, expert: gl.tensor, part: gl.tensor, UP: gl.constexpr, PLAN: gl.constexpr
) -> None:
    """Steps count on from one pass to the next, so that each barrier's phase follows from the step."""
    x, w13, token_blocks, weight_blocks, filled = ring
    BLOCKS: gl.constexpr = PLAN.up_depth // 64
    STEPS: gl.constexpr = (UP.depth + PLAN.up_depth - 1) // PLAN.up_depth
    ROWS: gl.constexpr = PLAN.slice * UP.halves
    stage = step % PLAN.up_stages
    mbarrier.expect(filled.index(stage), (ROWS + PLAN.tokens) * PLAN.up_depth * 2)
    for i in gl.static_range(BLOCKS):
        k, block = step % STEPS * PLAN.up_depth + i * 64, stage * BLOCKS + i
        load_weights(w13, expert, part * ROWS, k, filled.index(stage), weight_blocks.index(block), UP)
        tma.async_copy_global_to_shared(x, [0, k], filled.index(stage), token_blocks.index(block))


@gluon.jit
def _request_down(
    ring: gl.tuple, step: gl.tensor, expert: gl.tensor, part: gl.tensor, DOWN: gl.constexpr, PLAN: gl.constexpr
) -> None:
    w2, weight_blocks, filled = ring
    BLOCKS: gl.constexpr = (PLAN.slice + 63) // 64
    STEPS: gl.constexpr = (DOWN.rows + PLAN.down_rows - 1) // PLAN.down_rows
    stage = step % PLAN.down_stages
    mbarrier.expect(filled.index(stage), PLAN.down_rows * PLAN.slice * 2)
    for i in gl.static_range(BLOCKS):
        row, k = step % STEPS * PLAN.down_rows, part * PLAN.slice + i * 64
        load_weights(w2, expert, row, k, filled.index(stage), weight_blocks.index(stage * BLOCKS + i), DOWN)


@gluon.jit
def _multiply_up(ring: gl.tuple, turn: gl.tuple, UP: gl.constexpr, PLAN: gl.constexpr, MMA: gl.constexpr) -> gl.tensor:
    _, _, token_blocks, weight_blocks, filled = ring
    expert, part, current, passes = turn
    BLOCKS: gl.constexpr = PLAN.up_depth // 64
    STEPS: gl.constexpr = (UP.depth + PLAN.up_depth - 1) // PLAN.up_depth
    product = gl.zeros((PLAN.slice * UP.halves, PLAN.tokens), gl.float32, MMA)
    for step in range(current * STEPS, (current + 1) * STEPS):
        stage = step % PLAN.up_stages
        mbarrier.wait(filled.index(stage), step // PLAN.up_stages & 1)
        running = hopper.warpgroup_mma_init(product)
        for i in gl.static_range(BLOCKS):
            tokens = token_blocks.index(stage * BLOCKS + i).permute((1, 0))
            running = hopper.warpgroup_mma(weight_blocks.index(stage * BLOCKS + i), tokens, running, is_async=True)
        product = hopper.warpgroup_mma_wait(0, (running,))
        if step + PLAN.up_stages < passes * STEPS:
            sync_warps()
            _request_up(ring, step + PLAN.up_stages, expert, part, UP, PLAN)
    return product


@gluon.jit
def _activate(
    product: gl.tensor,
    routing_weight: gl.tensor,
    bias: gl.tensor,
    turn: gl.tuple,
    UP: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
) -> gl.tensor:
    """From stored rows [halves * slice, tokens] to activations [tokens, slice] in their natural order."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4, 2], [4, 8, 1], [PLAN.warps, 1, 1], [2, 1, 0])
    digits = product.reshape(PLAN.slice // 32, UP.halves, 4, 4, 2, PLAN.tokens).permute(5, 0, 3, 2, 4, 1)
    halves = gl.convert_layout(digits.reshape(PLAN.tokens, PLAN.slice, UP.halves), LAYOUT)
    if UP.gated:
        gate, up = gl.split(halves)
    else:
        gate = gl.sum(halves, 2)
        up = gate
    routing_weight = gl.convert_layout(routing_weight, gl.SliceLayout(1, gate.type.layout))[:, None]
    inner = turn[1] * PLAN.slice + gl.arange(0, PLAN.slice, gl.SliceLayout(0, gate.type.layout))[None, :]
    return finish_up(gate, up, routing_weight, bias, turn[0], inner, UP, LAYER)


@gluon.jit
def _multiply_down(
    ring: gl.tuple,
    activated: gl.shared_memory_descriptor,
    targets: gl.tensor,
    live: gl.tensor,
    routing_weight: gl.tensor,
    bias: gl.tensor,
    turn: gl.tuple,
    DOWN: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
    MMA: gl.constexpr,
) -> None:
    _, weight_blocks, filled = ring
    expert, part, current, passes = turn
    DEPTH: gl.constexpr = weight_blocks.shape[2]
    BLOCKS: gl.constexpr = PLAN.slice // DEPTH
    STEPS: gl.constexpr = (DOWN.rows + PLAN.down_rows - 1) // PLAN.down_rows
    line = gl.arange(0, PLAN.down_rows, gl.SliceLayout(1, MMA))[:, None]
    for first in range(0, DOWN.rows, PLAN.down_rows):
        step = current * STEPS + first // PLAN.down_rows
        stage = step % PLAN.down_stages
        mbarrier.wait(filled.index(stage), step // PLAN.down_stages & 1)
        running = hopper.warpgroup_mma_init(gl.zeros((PLAN.down_rows, PLAN.tokens), gl.float32, MMA))
        for i in gl.static_range(BLOCKS):
            inputs = (activated if BLOCKS == 1 else activated.slice(i * DEPTH, DEPTH, 1)).permute((1, 0))
            weights = weight_blocks.index(stage * BLOCKS + i)
            running = hopper.warpgroup_mma(weights, inputs, running, use_acc=i > 0, is_async=True)
        partial = hopper.warpgroup_mma_wait(0, (running,))
        if step + PLAN.down_stages < passes * STEPS:
            sync_warps()
            _request_down(ring, step + PLAN.down_stages, expert, part, DOWN, PLAN)
        outputs = first + swap_digits(line)
        partial = finish_down(partial, routing_weight[None, :], bias, part == 0, expert, outputs, DOWN, LAYER)
        inside = live[None, :] & below(first + line, DOWN.rows, PLAN.down_rows)
        gl.store(targets[None, :] + first + line, partial.to(targets.dtype.element_ty), inside)


@gluon.jit(do_not_specialize=["tokens"])
def one_kernel(
    x: tma.tensor_descriptor,
    up_blocks: tma.tensor_descriptor,
    down_blocks: tma.tensor_descriptor,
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
    SLICES: gl.constexpr = (UP.rows + PLAN.slice - 1) // PLAN.slice
    UP_BLOCKS: gl.constexpr = PLAN.up_stages * PLAN.up_depth // 64
    UP_STEPS: gl.constexpr = (UP.depth + PLAN.up_depth - 1) // PLAN.up_depth
    DOWN_STEPS: gl.constexpr = (DOWN.rows + PLAN.down_rows - 1) // PLAN.down_rows
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [PLAN.warps, 1], [16, PLAN.tokens, 16])
    # A warp for each token's logits; ready-made ids are few enough for every warp to hold 16 tokens' worth.
    ROUTES: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2] if ROUTING is None else [1, 32], [PLAN.warps, 1], [1, 0])
    up_stages = allocate_blocks(x, UP_BLOCKS), allocate_blocks(up_blocks, UP_BLOCKS)
    up_ring = x, up_blocks, up_stages[0], up_stages[1], allocate_barriers(PLAN.up_stages, 1)
    down_stages = allocate_blocks(down_blocks, PLAN.down_stages * ((PLAN.slice + 63) // 64))
    down_ring = down_blocks, down_stages, allocate_barriers(PLAN.down_stages, 1)
    activated = gl.allocate_shared_memory(x.dtype, [PLAN.tokens, PLAN.slice], down_blocks.layout)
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
    for step in range(gl.minimum(PLAN.up_stages, passes * UP_STEPS)):
        _request_up(up_ring, step, expert, part, UP, PLAN)
    for step in range(gl.minimum(PLAN.down_stages, passes * DOWN_STEPS)):
        _request_down(down_ring, step, expert, part, DOWN, PLAN)
    weights = read_weights(routes, router, choice, token, place, tokens, ROUTING, LAYER)

    for current in range(passes):
        turn = expert, part, current, passes
        tile = gl.arange(0, PLAN.tokens, gl.SliceLayout(0, MMA))
        slot, routing_weight, mine = take_slots(mine, weights, token, place, tile, LAYER)
        product = _multiply_up(up_ring, turn, UP, PLAN, MMA)
        activated.store(_activate(product, routing_weight, up_bias, turn, UP, LAYER, PLAN).to(x.dtype))
        hopper.fence_async_shared()
        sync_warps()
        targets = parts + (slot * SLICES + part).to(gl.int64) * DOWN.rows
        _multiply_down(
            down_ring, activated, targets, slot >= 0, routing_weight, down_bias, turn, DOWN, LAYER, PLAN, MMA
        )
