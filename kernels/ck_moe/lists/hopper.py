"""`grouped_gemm` on Hopper, in Gluon, for operands that TMA can read.

One warpgroup walks the list and fills a ring of shared-memory stages. Two multiply (`multiply.py`).
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ck_moe.feeder import SCALAR, Ring, advance, await_stage, post_work
from ck_moe.hopper import allocate_barriers, block_bytes, copy_block, sync_warps
from ck_moe.lists.multiply import multiply
from ck_moe.lists.problems import (
    Listing,
    Matrix,
    count_pieces,
    depth_range,
    load_gemm,
)
from ck_moe.lists.walk import SCANNED, find_work, first_leap, locate_tile, next_leap
from ck_moe.primitives import start_next_kernel, wait_for_inputs

_MULTIPLYING_REGISTERS, _FEEDING_REGISTERS = gl.constexpr(232), gl.constexpr(40)
REGISTERS = (2 * _MULTIPLYING_REGISTERS.value + _FEEDING_REGISTERS.value) // 3


@gluon.constexpr_function
def _ring_shape(count: int, rows: int, columns: int, transposed: bool) -> list[int]:
    return [count, columns, rows] if transposed else [count, rows, columns]


@gluon.constexpr_function
def _block_shape(blocks: Any) -> list[int]:
    return list(blocks.shape)[1:]


@gluon.jit
def _describe(matrix: Matrix, blocks: gl.shared_memory_descriptor) -> tma.tensor_descriptor:
    SHAPE: gl.constexpr = _block_shape(blocks.type)
    sizes = [matrix.rows, matrix.columns]
    return tma.make_tensor_descriptor(matrix.start, sizes, [matrix.row_stride, 1], SHAPE, blocks.type.layout)


@gluon.jit
def _await_loads(ring: Ring, stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> None:
    """The feeder's wait for all that it has asked for. Stages from `stage` on were last filled a lap ago, or never."""
    for each in gl.static_range(STAGES):
        await_stage(ring, each, phase ^ (each < stage).to(gl.int32))
    sync_warps()


@gluon.jit
def _copy(
    source: tma.tensor_descriptor,
    row: gl.tensor,
    column: gl.tensor,
    arrived: gl.shared_memory_descriptor,
    block: gl.shared_memory_descriptor,
    TRANSPOSED: gl.constexpr,
) -> None:
    copy_block(source, [column, row] if TRANSPOSED else [row, column], arrived, block)


@gluon.jit
def _feed(ring: Ring, listing: Listing, PLAN: gl.constexpr) -> None:
    """Announces a tile as its group and part of K, first row, count of steps and first column."""
    BYTES: gl.constexpr = 2 * block_bytes(ring.tokens.type) + block_bytes(ring.weights.type)
    lane = gl.arange(0, SCANNED, SCALAR)
    stage, phase, leap = 0, 1, first_leap()
    group, piece = find_work(listing, listing.length * 0, gl.program_id(0), lane, count_pieces, PLAN)
    while group < listing.length:
        gemm, pieces = load_gemm(listing, group, PLAN), count_pieces(listing, group, PLAN)
        _await_loads(ring, stage, phase, PLAN.stages)  # they read the descriptors that are now overwritten
        a, b = _describe(gemm.a, ring.tokens), _describe(gemm.b, ring.weights)
        while piece < pieces:
            part, row, column = locate_tile(piece, gemm.m, gemm.n, PLAN)
            first, end = depth_range(gemm.k, part, listing.parts, PLAN)
            steps = gl.maximum((end - first + PLAN.depth - 1) // PLAN.depth, 1)  # past K, TMA gives zeros
            for step in range(steps):
                mbarrier.wait(ring.freed.index(stage), phase)
                if step == 0:
                    post_work(ring, stage, (group * listing.parts + part, row, steps, column))
                arrived, k = ring.filled.index(stage), first + step * PLAN.depth
                mbarrier.expect(arrived, BYTES)
                _copy(b, k, column, arrived, ring.weights.index(stage), PLAN.b_transposed)
                for half in gl.static_range(2):
                    block = ring.tokens.index(2 * stage + half)
                    _copy(a, row + half * PLAN.rows // 2, k, arrived, block, PLAN.a_transposed)
                stage, phase = advance(stage, phase, PLAN.stages)
            piece, leap = piece + leap, next_leap(leap)
        group, piece = find_work(listing, group + 1, piece - pieces, lane, count_pieces, PLAN)
    mbarrier.wait(ring.freed.index(stage), phase)
    post_work(ring, stage, (0, 0, 0, 0))
    mbarrier.arrive(ring.filled.index(stage))


@gluon.jit(do_not_specialize=Listing._fields)
def hopper_kernel(
    problems: gl.tensor,
    length: gl.tensor,
    a: gl.tensor,
    b: gl.tensor,
    out: gl.tensor,
    parts: gl.tensor,
    part_stride: gl.int64,
    PLAN: gl.constexpr,
) -> None:
    A_SHAPE: gl.constexpr = _ring_shape(2 * PLAN.stages, PLAN.rows // 2, PLAN.depth, PLAN.a_transposed)
    B_SHAPE: gl.constexpr = _ring_shape(PLAN.stages, PLAN.depth, PLAN.columns, PLAN.b_transposed)
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, a.dtype.element_ty.primitive_bitwidth, 2)
    ring = Ring(
        gl.allocate_shared_memory(a.dtype.element_ty, A_SHAPE, SWIZZLED),
        gl.allocate_shared_memory(b.dtype.element_ty, B_SHAPE, SWIZZLED),
        gl.constexpr(None),
        gl.constexpr(None),
        allocate_barriers(PLAN.stages, 1),
        allocate_barriers(PLAN.stages, 2),
        gl.allocate_shared_memory(gl.int32, [4 * PLAN.stages, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    hopper.fence_async_shared()
    listing = Listing(problems, length, a, b, out, parts, part_stride)
    wait_for_inputs()
    start_next_kernel()
    gl.warp_specialize(
        [
            (multiply, (ring, listing, PLAN, gl.constexpr(0))),
            (multiply, (ring, listing, PLAN, gl.constexpr(1))),
            (_feed, (ring, listing, PLAN)),
        ],
        [4, 4],
        [_MULTIPLYING_REGISTERS, _FEEDING_REGISTERS],
    )
