"""The two rings of shared memory through which a block of the Hopper one-kernel form streams its slice.

16-bit weights come in blocks of 64 columns for wgmma; quantized ones in a block for each stage, and are decoded.

`work` is the expert, the slice and the number of passes. Steps count on from one pass to the next, so that each
barrier's phase follows from the step.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ck_moe.decoding_hopper import multiply_decoded, sync_product
from ck_moe.hopper import (
    block_at,
    block_bytes,
    copy_block,
    describe_packed,
    describe_rows,
    finish_reads,
    load_scales,
    load_weights,
    sync_warps,
)
from ck_moe.layout import PANEL
from ck_moe.packed import PackedLayout
from ck_moe.plans import OneKernelPlan
from ck_moe.weights import Experts, Layout, Matrices


class SliceRing(NamedTuple):
    """Each descriptor with its blocks. Only quantized weights have scales, and only up has tokens."""

    barriers: Any  # for each stage `filled`, then for each `freed`
    weight_source: Any
    weights: Any
    scale_source: Any
    scales: Any
    token_source: Any
    tokens: Any


def describe_operands(x: torch.Tensor, experts: Experts, plan: OneKernelPlan) -> tuple[TensorDescriptor | None, ...]:
    return (
        describe_rows(x, plan.tokens, PANEL if experts.scheme is None else plan.up_depth),
        *_describe(experts.up, experts.up_layout, plan.slice * experts.up_layout.halves, plan.up_depth),
        *_describe(experts.down, experts.down_layout, plan.down_rows, plan.slice),
    )


def _describe(matrices: Matrices, layout: Layout, rows: int, depth: int) -> tuple[TensorDescriptor | None, ...]:
    if isinstance(layout, PackedLayout):
        return describe_packed(matrices, layout, rows, depth)
    return describe_rows(matrices.values, rows, min(depth, PANEL)), None


@gluon.jit
def step_count(W: gl.constexpr, PLAN: gl.constexpr, IS_UP: gl.constexpr) -> gl.tensor:
    """In one pass."""
    return gl.cdiv(W.depth, PLAN.up_depth) if IS_UP else gl.cdiv(W.rows, PLAN.down_rows)


@gluon.jit
def _request(
    ring: SliceRing, step: gl.tensor, work: gl.tuple, W: gl.constexpr, PLAN: gl.constexpr, IS_UP: gl.constexpr
) -> None:
    STAGES: gl.constexpr = ring.barriers.shape[0] // 2
    BLOCKS: gl.constexpr = ring.weights.shape[0] // (STAGES * W.planes)
    SCALE_BYTES: gl.constexpr = block_bytes(ring.scales.type) if W.packed else 0
    TOKEN_BYTES: gl.constexpr = block_bytes(ring.tokens.type) if IS_UP else 0
    expert, first, index = work[0], work[1] * PLAN.slice, step % step_count(W, PLAN, IS_UP)
    row, k = first * W.halves if IS_UP else index * PLAN.down_rows, index * PLAN.up_depth if IS_UP else first
    stage = step % STAGES
    arrived = ring.barriers.index(stage)
    mbarrier.expect(arrived, BLOCKS * (W.planes * block_bytes(ring.weights.type) + SCALE_BYTES + TOKEN_BYTES))
    for i in gl.static_range(BLOCKS):
        load_weights(ring.weight_source, expert, row, k + i * 64, arrived, ring.weights, stage * BLOCKS + i, W)
        if W.packed:
            load_scales(ring.scale_source, expert, row, k, arrived, block_at(ring.scales, stage), W)
        if IS_UP:
            copy_block(ring.token_source, [0, k + i * 64], arrived, ring.tokens.index(stage * BLOCKS + i))


@gluon.jit
def fill(ring: SliceRing, work: gl.tuple, W: gl.constexpr, PLAN: gl.constexpr, IS_UP: gl.constexpr) -> None:
    """Without feeders: request the first stages. `multiply_step` then refills each one that it has used."""
    for step in range(gl.minimum(ring.barriers.shape[0] // 2, work[2] * step_count(W, PLAN, IS_UP))):
        _request(ring, step, work, W, PLAN, IS_UP)


@gluon.jit
def feed(ring: SliceRing, work: gl.tuple, W: gl.constexpr, PLAN: gl.constexpr, IS_UP: gl.constexpr) -> None:
    """The whole life of a feeder warp."""
    STAGES: gl.constexpr = ring.barriers.shape[0] // 2
    for step in range(work[2] * step_count(W, PLAN, IS_UP)):
        mbarrier.wait(ring.barriers.index(STAGES + step % STAGES), step // STAGES & 1 ^ 1)
        finish_reads(W.packed)
        _request(ring, step, work, W, PLAN, IS_UP)


@gluon.jit
def zeros(ROWS: gl.constexpr, DEPTH: gl.constexpr, W: gl.constexpr, PLAN: gl.constexpr) -> gl.tensor:
    """A product to add steps to; `total` makes it [ROWS, tokens]."""
    if W.packed:
        product = sync_product(ROWS, DEPTH, PLAN.tokens, PLAN.warps, W)
    else:
        MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [PLAN.warps, 1], [16, PLAN.tokens, 16])
        product = gl.zeros((ROWS, PLAN.tokens), gl.float32, MMA)
    return product


@gluon.jit
def total(product: gl.tensor, W: gl.constexpr) -> gl.tensor:
    return gl.sum(product, 0) if W.packed else product


@gluon.jit
def multiply_step(
    product: gl.tensor,
    ring: SliceRing,
    step: gl.tensor,
    work: gl.tuple,
    activated: gl.shared_memory_descriptor,
    W: gl.constexpr,
    PLAN: gl.constexpr,
) -> gl.tensor:
    """`activated` is down's input, and None for up."""
    IS_UP: gl.constexpr = activated is None
    STAGES: gl.constexpr = ring.barriers.shape[0] // 2
    BLOCKS: gl.constexpr = ring.weights.shape[0] // (STAGES * W.planes)
    stage = step % STAGES
    mbarrier.wait(ring.barriers.index(stage), step // STAGES & 1)
    if W.packed:
        inputs = ring.tokens.index(stage) if IS_UP else activated
        product = multiply_decoded(product, ring.weights, ring.scales, stage, inputs, W)
    else:
        running = hopper.warpgroup_mma_init(product)
        for i in gl.static_range(BLOCKS):
            if IS_UP:
                inputs = ring.tokens.index(stage * BLOCKS + i)
            else:
                inputs = activated if BLOCKS == 1 else activated.slice(i * 64, 64, 1)
            weights, inputs = ring.weights.index(stage * BLOCKS + i), inputs.permute((1, 0))
            running = hopper.warpgroup_mma(weights, inputs, running, use_acc=IS_UP or i > 0, is_async=True)
        product = hopper.warpgroup_mma_wait(0, (running,))

    if PLAN.feeders:
        sync_warps()
        mbarrier.arrive(ring.barriers.index(STAGES + stage))
    elif step + STAGES < work[2] * step_count(W, PLAN, IS_UP):
        sync_warps()
        finish_reads(W.packed)
        _request(ring, step + STAGES, work, W, PLAN, IS_UP)
    return product
