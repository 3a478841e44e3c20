"""What the Gluon kernels share: TMA descriptors, rings of shared memory, and their barriers."""

import functools
from collections.abc import Sequence

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ck_moe.packed import PackedLayout
from ck_moe.weights import Matrices

sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in Triton 3.7
copy_block, copy_cells = (  # renamed in Triton 3.8
    getattr(module, "async_load", None) or module.async_copy_global_to_shared for module in (tma, async_copy)
)
_shared_layout = functools.cache(gl.NVMMASharedLayout)


def _describe(tensor: torch.Tensor, block: Sequence[int], swizzled: bool = True) -> TensorDescriptor:
    """TMA fills what lies past the tensor's edges with zeros."""
    swizzle = min(128, block[-1] * tensor.itemsize) if swizzled else 0
    return TensorDescriptor.from_tensor(tensor, list(block), _shared_layout(swizzle, 8 * tensor.itemsize, len(block)))


def describe_rows(tensor: torch.Tensor, rows: int, depth: int) -> TensorDescriptor:
    """`tensor` as one tall matrix, read in blocks of rows x depth."""
    return _describe(tensor.flatten(0, -2), (rows, depth))


def describe_packed(matrices: Matrices, layout: PackedLayout, rows: int, depth: int) -> tuple[TensorDescriptor, ...]:
    """One plane's words in blocks [1, panels, lines, words] or [1, strips, 1, words], and scales.

    A row of 4 bits a weight is too short to move well, so 8 make a line.
    """
    if layout.in_strips:
        strips = matrices.values.view(len(matrices.values), -1, layout.planes, layout.panel)
        words = _describe(strips, (1, rows // 8, 1, depth), swizzled=False)
    else:
        fold, panel = 8 if layout.plane_bits == 4 else 1, min(depth, layout.panel)
        lines = matrices.values.view(len(matrices.values), layout.panels, layout.held_rows // fold, -1)
        words = _describe(lines, (1, depth // panel, rows // fold, fold * panel * layout.plane_bits // 32))
    return words, describe_scales(matrices, layout, rows, depth)


def describe_scales(matrices: Matrices, layout: PackedLayout, rows: int, depth: int) -> TensorDescriptor:
    assert matrices.scales is not None
    return _describe(matrices.scales, (1, max(1, depth // layout.group), rows // layout.scale_rows), swizzled=False)


@gluon.constexpr_function
def _bytes(shape: Sequence[int], dtype: gl.dtype) -> int:
    bits = dtype.primitive_bitwidth
    for size in shape:
        bits *= size
    return bits // 8


@gluon.constexpr_function
def block_bytes(blocks: gl.shared_memory_descriptor_type) -> int:
    return _bytes(list(blocks.shape)[1:], blocks.element_ty)


@gluon.constexpr_function
def _spacing(size: int) -> int:
    """TMA writes at multiples of 128 bytes, so smaller blocks leave gaps."""
    return max(1, 128 // size)


@gluon.constexpr_function
def _ring_shape(count: int, shape: Sequence[int], dtype: gl.dtype) -> list[int]:
    return [count * _spacing(_bytes(shape, dtype)), *shape]


@gluon.jit
def allocate_blocks(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = _ring_shape(COUNT, source.block_type.shape, source.dtype)
    return gl.allocate_shared_memory(source.dtype, SHAPE, source.layout)


@gluon.jit
def block_at(blocks: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    return blocks.index(index * _spacing(block_bytes(blocks.type)))


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def finish_reads(WANTED: gl.constexpr) -> None:
    """Must come between loads from a stage to registers and its refill: TMA overtakes those that a barrier let by."""
    if WANTED:
        fence_async_shared()


@gluon.jit
def load_weights(
    source: tma.tensor_descriptor,
    expert: gl.tensor,
    row: gl.tensor,
    k: gl.tensor,
    arrived: gl.shared_memory_descriptor,
    blocks: gl.shared_memory_descriptor,
    index: gl.tensor,
    W: gl.constexpr,
) -> None:
    """Start copying the weights at this stored row and depth to the blocks, one for each plane, that `index` names.

    From `describe_rows`, rows past the matrix's last are another panel's.
    """
    for plane in gl.static_range(W.planes):
        block = blocks.index(index * W.planes + plane)
        if len(block.shape) == 4 and W.in_strips:
            corner = [expert, row // 8, plane, k]
        elif len(block.shape) == 4 and W.plane_bits == 4:
            corner = [expert, k // W.panel, row // 8, 32 * plane]
        elif len(block.shape) == 4:
            corner = [expert, k // W.panel, row, k % W.panel // 4]
        elif W.panels == 1:
            corner = [expert * W.stored_rows + row, k]
        else:
            corner = [(expert * W.panels + k // W.panel) * W.stored_rows + row, k % W.panel]
        copy_block(source, corner, arrived, block)


@gluon.jit
def load_scales(
    source: tma.tensor_descriptor,
    expert: gl.tensor,
    row: gl.tensor,
    k: gl.tensor,
    arrived: gl.shared_memory_descriptor,
    block: gl.shared_memory_descriptor,
    W: gl.constexpr,
) -> None:
    copy_block(source, [expert, k // W.group, row // W.scale_rows], arrived, block)
