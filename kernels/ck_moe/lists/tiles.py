"""How the portable kernels over a problem list load their operands and store their results."""

import torch
import triton
import triton.language as tl

from ck_moe.launch import describe
from ck_moe.lists.problems import Matrix, elements, from_corner, store_tile
from ck_moe.primitives import narrow


def as_operand(tensor: torch.Tensor) -> torch.Tensor:
    """Where the GPU has no e4m3, fp8 goes in as unsigned bytes, which `load_tile` decodes."""
    device = describe(tensor.device)
    is_native = tensor.dtype != torch.float8_e4m3fn or (device.arch.startswith("sm") and not device.predates_fp8)
    return tensor if is_native else tensor.view(torch.uint8)


@triton.jit
def load_tile(matrix: Matrix, row: tl.tensor, column: tl.tensor, VECTORS: tl.constexpr) -> tl.tensor:
    pointers, inside = elements(matrix, row, column, VECTORS)
    tile = tl.load(pointers, inside, 0.0)
    if tile.dtype == tl.uint8:
        # Move the fields to their places in an fp16, and make up for its larger exponent bias.
        fields = (tile.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True)
        tile = tl.where(tile & 0x7F == 0x7F, float("nan"), fields * 256).to(tl.float16)
    return tile


@triton.jit
def load_operand(
    matrix: Matrix, corner: tl.tuple, SHAPE: tl.constexpr, TRANSPOSED: tl.constexpr, VECTORS: tl.constexpr
) -> tl.tensor:
    """If TRANSPOSED, `matrix` describes the operand's transpose."""
    row, column = tl.arange(0, SHAPE[TRANSPOSED])[:, None], tl.arange(0, SHAPE[1 - TRANSPOSED])[None, :]
    tile = load_tile(from_corner(matrix, corner[TRANSPOSED], corner[1 - TRANSPOSED]), row, column, VECTORS)
    return tile.T if TRANSPOSED else tile


@triton.jit
def store_result(out: Matrix, total: tl.tensor) -> None:
    row, column = tl.arange(0, total.shape[0])[:, None], tl.arange(0, total.shape[1])[None, :]
    store_tile(out, row, column, narrow(total, out.start.dtype.element_ty))
