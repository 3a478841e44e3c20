"""The grouped GEMM on Hopper, in Gluon. It computes what `grouped._grouped_kernel` does.

One warpgroup feeds a ring of shared-memory stages, and two multiply, in the way that suits the weights and the plan.
"""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from ck_moe.feeder import Ring, Sources, feed, fill_arrivals
from ck_moe.gemm_rule import GemmRule
from ck_moe.grouped_decoded import decode_and_multiply
from ck_moe.grouped_direct import multiply_16_bits
from ck_moe.grouped_output import Targets
from ck_moe.grouped_scaled import multiply_8_bits
from ck_moe.hopper import allocate_barriers, allocate_blocks, describe_packed, describe_rows, describe_scales
from ck_moe.layout import expert_matrix, prefetch_rows
from ck_moe.packed import PackedLayout
from ck_moe.plans import GemmPlan
from ck_moe.primitives import start_next_kernel, wait_for_inputs
from ck_moe.tile_walk import weight_blocks
from ck_moe.weights import Layout, Matrices

# The registers of a thread that multiplies and of one that feeds, by the blocks on a multiprocessor.
_REGISTERS = {1: (224, 56), 2: (96, 48), 3: (64, 40)}
_8_BIT_REGISTERS = (232, 40)


def describe_operands(
    inputs: torch.Tensor, matrices: Matrices, layout: Layout, plan: GemmPlan, gemm: GemmRule
) -> tuple[Any, ...]:
    """The inputs, weights and weight scales."""
    rows = inputs if gemm.is_up or gemm.decodes else describe_rows(inputs, gemm.tile // 2, plan.depth)
    if not isinstance(layout, PackedLayout):
        return rows, describe_rows(matrices.values, plan.rows, plan.depth), None
    if gemm.decodes:
        return rows, *describe_packed(matrices, layout, plan.rows // 2, plan.depth)
    weights = describe_rows(matrices.values.view(inputs.dtype), plan.rows, plan.depth)
    return rows, weights, describe_scales(matrices, layout, plan.rows, plan.depth)


@gluon.constexpr_function
def _registers(quantized: bool, decodes: bool, blocks: int) -> tuple[int, int]:
    return _8_BIT_REGISTERS if quantized else _REGISTERS[blocks if decodes else 1]


def launch_options(plan: GemmPlan, gemm: GemmRule) -> dict[str, int]:
    multiplying, feeding = _registers(gemm.quantized, gemm.decodes, plan.blocks)
    return {"maxnreg": (2 * multiplying + feeding) // 3}


@gluon.jit
def _multiply(
    ring: Ring,
    targets: Targets,
    W: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
    GEMM: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    if GEMM.decodes:
        decode_and_multiply(ring, targets, W, LAYER, PLAN, GEMM, HALF)
    elif GEMM.quantized:
        multiply_8_bits(ring, targets, W, LAYER, PLAN, GEMM, HALF)
    else:
        multiply_16_bits(ring, targets, W, LAYER, PLAN, GEMM, HALF)


@gluon.jit
def run_ring(
    sources: Sources,
    table: gl.tuple,
    targets: Targets,
    groups: gl.tensor,
    W: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
    GEMM: gl.constexpr,
) -> None:
    """A whole kernel. `table` holds the tiles, their count, and the counter that work is claimed from."""
    weight_tiles, scale_tiles, input_scales = sources.weight_tiles, sources.scale_tiles, sources.input_scales
    WEIGHT_PIECES: gl.constexpr = 2 if GEMM.decodes else 1
    TOKEN_PIECES: gl.constexpr = 2 // WEIGHT_PIECES
    TOKEN_SHAPE: gl.constexpr = [TOKEN_PIECES * PLAN.stages, GEMM.tile // TOKEN_PIECES, PLAN.depth]
    TOKEN_LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2) if GEMM.decodes else weight_tiles.layout
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    ring = Ring(
        gl.allocate_shared_memory(W.operand if GEMM.decodes else weight_tiles.dtype, TOKEN_SHAPE, TOKEN_LAYOUT),
        allocate_blocks(weight_tiles, WEIGHT_PIECES * PLAN.stages * W.planes),
        gl.allocate_shared_memory(gl.float32, [PLAN.stages, GEMM.tile], FLAT)
        if input_scales is not None
        else input_scales,
        allocate_blocks(scale_tiles, WEIGHT_PIECES * PLAN.stages) if W.packed else scale_tiles,
        allocate_barriers(PLAN.stages, fill_arrivals(GEMM.is_up, W.packed)),
        allocate_barriers(PLAN.stages, 2),
        gl.allocate_shared_memory(gl.int32, [4 * PLAN.stages, 1], FLAT),
    )
    hopper.fence_async_shared()
    if GEMM.is_up or GEMM.flat:
        # While the sort finishes, guess that each expert has one tile and start on its weights.
        BLOCKS: gl.constexpr = weight_blocks(W.stored_rows, PLAN.rows)
        guess, row = gl.program_id(0) // BLOCKS, gl.program_id(0) % BLOCKS * PLAN.rows
        prefetch_rows(expert_matrix(sources.weights, guess, W), row, guess < groups, W, PLAN.rows, PLAN.prefetch)
        wait_for_inputs()
    start_next_kernel()
    REGISTERS: gl.constexpr = _registers(GEMM.quantized, GEMM.decodes, PLAN.blocks)
    gl.warp_specialize(
        [
            (_multiply, (ring, targets, W, LAYER, PLAN, GEMM, gl.constexpr(0))),
            (_multiply, (ring, targets, W, LAYER, PLAN, GEMM, gl.constexpr(1))),
            (feed, (ring, sources, table, W, PLAN, GEMM)),
        ],
        [4, 4],
        [REGISTERS[0], REGISTERS[1]],
    )


@gluon.jit
def grouped_kernel(
    inputs: gl.base_value,
    weight_tiles: tma.tensor_descriptor,
    scale_tiles: tma.tensor_descriptor,
    input_scales: gl.tensor,
    weights: gl.tensor,
    bias: gl.tensor,
    out_smoothing: gl.tensor,
    out: gl.tensor,
    out_scales: gl.tensor,
    slots: gl.tensor,
    routing_weights: gl.tensor,
    tiles: gl.tensor,
    live_tiles: gl.tensor,
    claimed: gl.tensor,
    W: gl.constexpr,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
    GEMM: gl.constexpr,
) -> None:
    sources = Sources(inputs, weight_tiles, input_scales, scale_tiles, weights, slots)
    targets = Targets(bias, out_smoothing, out, out_scales, slots, routing_weights, None)
    run_ring(sources, (tiles, live_tiles, claimed + GEMM.is_up), targets, LAYER.experts, W, LAYER, PLAN, GEMM)
