"""Copies the matrices that a GEMM could not load 16 bytes at a time. That costs far less than loading them slowly."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl

from ck_moe.launch import describe, launch
from ck_moe.layout import round_up
from ck_moe.lists import plans
from ck_moe.lists.outputs import output_starts
from ck_moe.lists.problems import VECTOR_BYTES, Listing, count_pieces, from_corner, is_whole_vectors, load_gemm
from ck_moe.lists.tiles import load_operand, store_result
from ck_moe.lists.upload import offset_from, upload
from ck_moe.lists.walk import SCANNED, find_work, locate_tile
from ck_moe.primitives import start_next_kernel, wait_for_inputs

_CACHE_LINE = 128  # bytes


def is_column_major(matrix: torch.Tensor) -> bool:
    """Or nearer to that than to row-major."""
    row_stride, column_stride = matrix.stride()
    return column_stride != 1 and row_stride < column_stride


def _needs_copy(matrix: torch.Tensor) -> bool:
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    misaligned = (matrix.data_ptr() | (row_stride | columns) * matrix.itemsize) % VECTOR_BYTES.value
    return rows * columns > 0 and (misaligned > 0 or column_stride != 1 or row_stride < columns)


def _padded_width(matrix: torch.Tensor) -> int:
    """Long rows start on cache lines, or each tile's rows would straddle them."""
    size = matrix.shape[1] * matrix.itemsize
    return round_up(size, _CACHE_LINE if size > 4 * _CACHE_LINE else VECTOR_BYTES.value) // matrix.itemsize


def repacked(matrices: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The same matrices, all of one dtype, in aligned rows that are padded with zeros to a multiple of 16 bytes."""
    results, first = list(matrices), matrices[0]
    copied = [i for i, matrix in enumerate(matrices) if _needs_copy(matrix)]
    if not copied:
        return results
    shapes = [(len(matrices[i]), _padded_width(matrices[i])) for i in copied]
    *starts, length = output_starts(shapes)
    buffer, by_layout = first.new_empty(length), defaultdict(list)
    for i, (rows, width), start in zip(copied, shapes, starts, strict=True):
        source, columns = matrices[i], matrices[i].shape[1]
        results[i] = buffer.as_strided((rows, columns), (width, 1), start)
        place = offset_from(first, source), *source.stride()
        by_layout[is_column_major(source)].append((rows, width, columns, *place, 0, 0, 0, start, width, 1))
    words = torch.int8 if first.itemsize == 1 else torch.int16
    for transposed, problems in by_layout.items():
        plan = replace(plans.REPACK, a_transposed=transposed)
        arguments = upload(problems, first.device), len(problems), first.view(words), buffer.view(words), plan
        grid = plan.grid(describe(first.device), plan.tiles(problems))
        launch(_repack_kernel, grid, first.device, *arguments, num_warps=plan.warps, maxnreg=plan.registers)
    return results


@triton.jit(do_not_specialize=Listing._fields)
def _repack_kernel(problems: tl.tensor, length: tl.tensor, a: tl.tensor, out: tl.tensor, PLAN: tl.constexpr) -> None:
    """From each problem's [M, K] in `a` to its [M, N] in `out`."""
    SHAPE: tl.constexpr = PLAN.rows, PLAN.columns
    listing, lane = Listing(problems, length, a, a, out, 1, 0), tl.arange(0, SCANNED)
    wait_for_inputs()
    start_next_kernel()
    group, piece = find_work(listing, length * 0, tl.program_id(0), lane, count_pieces, PLAN)
    while group < length:
        gemm = load_gemm(listing, group, PLAN)
        _, row, column = locate_tile(piece, gemm.m, gemm.n, PLAN)
        if is_whole_vectors(gemm.a):
            tile = load_operand(gemm.a, (row, column), SHAPE, PLAN.a_transposed, True)
        else:
            tile = load_operand(gemm.a, (row, column), SHAPE, PLAN.a_transposed, False)
        store_result(from_corner(gemm.out, row, column), tile)
        group, piece = find_work(listing, group, piece + tl.num_programs(0), lane, count_pieces, PLAN)
