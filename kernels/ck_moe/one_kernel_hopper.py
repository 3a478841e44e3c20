"""The one-kernel form on Hopper, in Gluon. It computes what `one_kernel._one_kernel` does.

TMA fills two rings of shared memory, one for each GEMM, the moment the expert is known, so memory never idles between
them. Partial outputs go from the accumulators straight to memory, and so stay in the weights' stored row order.

A ring holds its barriers, then a descriptor and its blocks for the weights, for their scales, and in up's for x.
16-bit weights come in blocks of 64 columns for wgmma; quantized ones in a block for each stage, and are decoded.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ck_moe.assignment import block_position, find_expert, read_routes, read_weights, slice_count, take_slots
from ck_moe.decoding_hopper import multiply_decoded, sync_product
from ck_moe.epilogues import finish_down, finish_up, prefetch_bias
from ck_moe.hopper import (
    allocate_barriers,
    allocate_blocks,
    block_at,
    block_bytes,
    describe_rows,
    describe_scales,
    describe_words,
    load_scales,
    load_weights,
    sync_warps,
)
from ck_moe.layout import PANEL, expert_matrix, prefetch_rows, swap_digits
from ck_moe.packed import PackedLayout
from ck_moe.plans import OneKernelPlan
from ck_moe.primitives import below, start_next_kernel, wait_for_inputs
from ck_moe.streaming import gate_and_up
from ck_moe.weights import Experts, Layout, Matrices


def describe_operands(x: torch.Tensor, experts: Experts, plan: OneKernelPlan) -> tuple[TensorDescriptor | None, ...]:
    return (
        describe_rows(x, plan.tokens, PANEL if experts.scheme is None else plan.up_depth),
        *_describe(experts.up, experts.up_layout, plan.slice * experts.up_layout.halves, plan.up_depth),
        *_describe(experts.down, experts.down_layout, plan.down_rows, plan.slice),
    )


def _describe(matrices: Matrices, layout: Layout, rows: int, depth: int) -> tuple[TensorDescriptor | None, ...]:
    if not isinstance(layout, PackedLayout):
        return describe_rows(matrices.values, rows, min(depth, PANEL)), None
    assert matrices.scales is not None
    return describe_words(matrices.values, layout, rows, depth), describe_scales(matrices.scales, layout, rows, depth)


@gluon.jit
def _request(
    ring: gl.tuple,
    step: gl.tensor,
    expert: gl.tensor,
    row: gl.tensor,
    k: gl.tensor,
    W: gl.constexpr,
    IS_UP: gl.constexpr,
) -> None:
    """Steps count on from one pass to the next, so that each barrier's phase follows from the step."""
    BLOCKS: gl.constexpr = ring[2].shape[0] // ring[0].shape[0]
    SCALE_BYTES: gl.constexpr = block_bytes(ring[4].type) if W.packed else 0
    TOKEN_BYTES: gl.constexpr = block_bytes(ring[6].type) if IS_UP else 0
    stage = step % ring[0].shape[0]
    arrived = ring[0].index(stage)
    mbarrier.expect(arrived, BLOCKS * (block_bytes(ring[2].type) + SCALE_BYTES + TOKEN_BYTES))
    for i in gl.static_range(BLOCKS):
        load_weights(ring[1], expert, row, k + i * 64, arrived, ring[2].index(stage * BLOCKS + i), W)
        if W.packed:
            load_scales(ring[3], expert, row, k, arrived, block_at(ring[4], stage), W)
        if IS_UP:
            tma.async_copy_global_to_shared(ring[5], [0, k + i * 64], arrived, ring[6].index(stage * BLOCKS + i))


@gluon.jit
def _request_up(ring: gl.tuple, step: gl.tensor, turn: gl.tuple, UP: gl.constexpr, PLAN: gl.constexpr) -> None:
    k = step % gl.cdiv(UP.depth, PLAN.up_depth) * PLAN.up_depth
    _request(ring, step, turn[0], turn[1] * PLAN.slice * UP.halves, k, UP, True)


@gluon.jit
def _request_down(ring: gl.tuple, step: gl.tensor, turn: gl.tuple, DOWN: gl.constexpr, PLAN: gl.constexpr) -> None:
    row = step % gl.cdiv(DOWN.rows, PLAN.down_rows) * PLAN.down_rows
    _request(ring, step, turn[0], row, turn[1] * PLAN.slice, DOWN, False)


@gluon.jit
def _zeros(ROWS: gl.constexpr, DEPTH: gl.constexpr, W: gl.constexpr, PLAN: gl.constexpr) -> gl.tensor:
    if W.packed:
        product = sync_product(ROWS, DEPTH, PLAN.tokens, PLAN.warps, W)
    else:
        MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [PLAN.warps, 1], [16, PLAN.tokens, 16])
        product = gl.zeros((ROWS, PLAN.tokens), gl.float32, MMA)
    return product


@gluon.jit
def _total(product: gl.tensor, W: gl.constexpr) -> gl.tensor:
    return gl.sum(product, 0) if W.packed else product


@gluon.jit
def _multiply_step(
    product: gl.tensor, ring: gl.tuple, step: gl.tensor, activated: gl.shared_memory_descriptor, W: gl.constexpr
) -> gl.tensor:
    """`activated` is down's input; up's is in its ring."""
    STAGES: gl.constexpr = ring[0].shape[0]
    BLOCKS: gl.constexpr = ring[2].shape[0] // STAGES
    stage = step % STAGES
    mbarrier.wait(ring[0].index(stage), step // STAGES & 1)
    if W.packed:
        inputs = ring[6].index(stage) if activated is None else activated
        product = multiply_decoded(product, ring[2].index(stage), block_at(ring[4], stage), inputs, W)
    else:
        running = hopper.warpgroup_mma_init(product)
        for i in gl.static_range(BLOCKS):
            if activated is None:
                inputs = ring[6].index(stage * BLOCKS + i)
            else:
                inputs = activated if BLOCKS == 1 else activated.slice(i * 64, 64, 1)
            weights = ring[2].index(stage * BLOCKS + i)
            running = hopper.warpgroup_mma(
                weights, inputs.permute((1, 0)), running, use_acc=activated is None or i > 0, is_async=True
            )
        product = hopper.warpgroup_mma_wait(0, (running,))
    return product


@gluon.jit
def _multiply_up(ring: gl.tuple, turn: gl.tuple, UP: gl.constexpr, PLAN: gl.constexpr) -> gl.tensor:
    _, _, current, passes = turn
    STEPS: gl.constexpr = (UP.depth + PLAN.up_depth - 1) // PLAN.up_depth
    product = _zeros(PLAN.slice * UP.halves, PLAN.up_depth, UP, PLAN)
    for step in range(current * STEPS, (current + 1) * STEPS):
        product = _multiply_step(product, ring, step, None, UP)
        if step + PLAN.up_stages < passes * STEPS:
            sync_warps()
            _request_up(ring, step + PLAN.up_stages, turn, UP, PLAN)
    return _total(product, UP)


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
) -> None:
    expert, part, current, passes = turn
    STEPS: gl.constexpr = (DOWN.rows + PLAN.down_rows - 1) // PLAN.down_rows
    line = gl.arange(0, PLAN.down_rows, gl.SliceLayout(1, live.type.layout.parent))[:, None]
    for index in range(STEPS):
        step, first = current * STEPS + index, index * PLAN.down_rows
        product = _multiply_step(_zeros(PLAN.down_rows, PLAN.slice, DOWN, PLAN), ring, step, activated, DOWN)
        if step + PLAN.down_stages < passes * STEPS:
            sync_warps()
            _request_down(ring, step + PLAN.down_stages, turn, DOWN, PLAN)
        outputs = first + (line if DOWN.packed else swap_digits(line))
        adds_bias = index % slice_count(DOWN.depth, PLAN.slice) == part  # the slices share the wait for it
        partial = finish_down(
            _total(product, DOWN), routing_weight[None, :], bias, adds_bias, expert, outputs, DOWN, LAYER
        )
        inside = live[None, :] & below(first + line, DOWN.rows, PLAN.down_rows)
        gl.store(targets[None, :] + first + line, partial.to(targets.dtype.element_ty), inside)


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
    up_ring = (
        allocate_barriers(PLAN.up_stages, 1),
        up_blocks,
        allocate_blocks(up_blocks, UP_BLOCKS),
        up_scales,
        allocate_blocks(up_scales, UP_BLOCKS) if UP.packed else up_scales,
        x,
        allocate_blocks(x, UP_BLOCKS),
    )
    down_ring = (
        allocate_barriers(PLAN.down_stages, 1),
        down_blocks,
        allocate_blocks(down_blocks, DOWN_BLOCKS),
        down_scales,
        allocate_blocks(down_scales, DOWN_BLOCKS) if DOWN.packed else down_scales,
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
    for step in range(gl.minimum(PLAN.up_stages, passes * gl.cdiv(UP.depth, PLAN.up_depth))):
        _request_up(up_ring, step, (expert, part), UP, PLAN)
    for step in range(gl.minimum(PLAN.down_stages, passes * gl.cdiv(DOWN.rows, PLAN.down_rows))):
        _request_down(down_ring, step, (expert, part), DOWN, PLAN)
    prefetch_bias(up_bias, expert, (part == 0) & (passes > 0), UP)
    prefetch_bias(down_bias, expert, (part == 0) & (passes > 0), DOWN)
    weights = read_weights(routes, router, choice, token, place, tokens, ROUTING, LAYER)

    PARTIAL: gl.constexpr = _total(_zeros(PLAN.down_rows, PLAN.slice, DOWN, PLAN), DOWN).type.layout
    for current in range(passes):
        turn = expert, part, current, passes
        tile = gl.arange(0, PLAN.tokens, gl.SliceLayout(0, PARTIAL))
        slot, routing_weight, mine = take_slots(mine, weights, token, place, tile, LAYER)
        product = _multiply_up(up_ring, turn, UP, PLAN)
        activated.store(_activate(product, routing_weight, up_bias, turn, UP, LAYER, PLAN).to(x.dtype))
        hopper.fence_async_shared()
        sync_warps()
        targets = parts + (slot * slice_count(UP.rows, PLAN.slice) + part).to(gl.int64) * DOWN.rows
        _multiply_down(down_ring, activated, targets, slot >= 0, routing_weight, down_bias, turn, DOWN, LAYER, PLAN)
