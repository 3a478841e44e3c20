"""The launches behind `grouped_gemm` and `grouped_gemm_persistent`."""

import contextvars
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import triton

from ck_moe import list_hopper, list_plans
from ck_moe.launch import Device, describe, launch
from ck_moe.list_plans import ListPlan, Operands, Sizes
from ck_moe.list_portable import portable_kernel, sum_parts_kernel
from ck_moe.list_problems import VECTOR_BYTES
from ck_moe.list_tiles import as_operand
from ck_moe.list_upload import offset_from, upload


class Batch(NamedTuple):
    """The rows of a problem list that one launch walks. The count of tiles is None if only the GPU knows it."""

    problems: torch.Tensor
    plan: ListPlan
    tiles: int | None


def run_matrices(
    a: Sequence[torch.Tensor], b: Sequence[torch.Tensor], out: torch.Tensor, starts: Sequence[int], parts: int | None
) -> None:
    """Each product goes to `out` from its start on, row-major. Groups with the same layouts share a launch."""
    device, itemsize = describe(out.device), a[0].itemsize
    kinds: dict[tuple[bool, bool, bool], list[tuple[int, ...]]] = defaultdict(list)
    for left, right, start in zip(a, b, starts, strict=True):
        (m, k), n = left.shape, right.shape[1]
        if m and n:
            a_place, a_transposed, a_suits_tma = _place(left, a[0])
            b_place, b_transposed, b_suits_tma = _place(right, b[0])
            suits_tma = a_suits_tma and b_suits_tma and k > 0
            kinds[a_transposed, b_transposed, suits_tma].append((m, n, k, *a_place, *b_place, start, n, 1))
    if not kinds:
        return
    # The longest tiles go first, so that the blocks finish together.
    rows = [row for kind in kinds.values() for row in sorted(kind, key=lambda row: -row[2])]
    problems = upload(rows, out.device)
    batches, first = [], 0
    for (a_transposed, b_transposed, suits_tma), kind in kinds.items():
        operands = Operands(itemsize, a_transposed, b_transposed)
        plan = list_plans.fitted(list_plans.choose_tiles(kind, device, operands, suits_tma), device, operands)
        batches.append(Batch(problems[first : first + len(kind)], plan, plan.tiles(kind)))
        first += len(kind)
    summing = Batch(problems, list_plans.SUM, list_plans.SUM.tiles(rows))
    _run(batches, summing, a[0], b[0], out, parts or list_plans.choose_parts(rows, device))


def run_listed(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    problems: torch.Tensor,
    column_major: tuple[bool, bool],
    expected: Sizes,
    parts: int,
) -> None:
    device, operands = describe(out.device), Operands(a.itemsize, *column_major)
    plans = [list_plans.choose_tiles([expected] * len(problems), device, operands, suits_tma=True)]
    if plans[0].takes == "tma":
        plans.append(replace(list_plans.SMALL, takes="rest"))
    batches = [Batch(problems, list_plans.fitted(plan, device, operands), None) for plan in plans]
    _run(batches, Batch(problems, list_plans.SUM, None), a, b, out, parts)


def _place(matrix: torch.Tensor, base: torch.Tensor) -> tuple[tuple[int, ...], bool, bool]:
    """A matrix's fields in the list, whether it is nearer to column-major, and whether the Hopper kernel takes it."""
    strides, address, itemsize = matrix.stride(), matrix.data_ptr(), matrix.itemsize
    transposed = strides[1] != 1 and strides[0] < strides[1]
    aligned = strides[not transposed] == 1 and (address | strides[transposed] * itemsize) % VECTOR_BYTES.value == 0
    suits_tma = aligned and strides[transposed] >= matrix.shape[not transposed]
    return (offset_from(base, matrix), *strides), transposed, suits_tma


def _grid(batch: Batch, device: Device, parts: int) -> tuple[int]:
    resident = device.processors * batch.plan.blocks
    return (resident if batch.tiles is None else min(resident, batch.tiles * parts),)


def _run(
    batches: Sequence[Batch], summing: Batch, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, parts: int
) -> None:
    device = describe(out.device)
    a, b = as_operand(a), as_operand(b)
    sums = out if parts == 1 else out.new_empty(parts, out.numel(), dtype=torch.float32)
    for batch in batches:
        arguments = batch.problems, len(batch.problems), a, b, sums, parts, out.numel(), batch.plan
        grid, warps = _grid(batch, device, parts), batch.plan.warps
        if batch.plan.takes == "tma":
            # Triton asks an allocator for room for descriptors. In a copied context, the caller's own stays set.
            context = contextvars.copy_context()
            context.run(triton.set_allocator, lambda size, *_: out.new_empty(size, dtype=torch.uint8))
            kernel, registers = list_hopper.hopper_kernel, list_hopper.REGISTERS
            context.run(launch, kernel, grid, out.device, *arguments, num_warps=warps, maxnreg=registers)
        else:
            launch(portable_kernel, grid, out.device, *arguments, num_warps=warps, maxnreg=batch.plan.registers)
    if parts > 1:
        totals = summing.problems, len(summing.problems), sums, out, parts, out.numel(), summing.plan
        launch(sum_parts_kernel, _grid(summing, device, 1), out.device, *totals, num_warps=summing.plan.warps)
