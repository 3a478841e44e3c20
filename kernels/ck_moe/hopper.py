"""What the two Gluon kernels share: TMA descriptors and barriers."""

import functools

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in Triton 3.7


@functools.cache
def _swizzle(depth: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=2 * depth, element_bitwidth=16, rank=2)


def describe_rows(tensor: torch.Tensor, rows: int, depth: int) -> TensorDescriptor:
    """`tensor` as one tall matrix, read in blocks of rows x depth; TMA fills what lies past its edges with zeros."""
    return TensorDescriptor.from_tensor(tensor.flatten(0, -2), [rows, depth], _swizzle(depth))


@gluon.jit
def allocate_blocks(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [COUNT, source.block_shape[0], source.block_shape[1]], source.layout)


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def load_weights(
    source: tma.tensor_descriptor,
    expert: gl.tensor,
    row: gl.tensor,
    k: gl.tensor,
    arrived: gl.shared_memory_descriptor,
    block: gl.shared_memory_descriptor,
    W: gl.constexpr,
) -> None:
    """Start copying the block at this stored row and depth. Rows past the matrix's last are another panel's."""
    corner = [(expert * W.panels + k // W.panel) * W.stored_rows + row, k % W.panel]
    if W.panels == 1:
        corner = [expert * W.stored_rows + row, k]
    tma.async_copy_global_to_shared(source, corner, arrived, block)
