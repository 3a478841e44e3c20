"""The launches behind `grouped_gemm` and `grouped_gemm_persistent`."""

import contextvars
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import triton

from ck_moe.launch import describe, launch
from ck_moe.lists import hopper, plans
from ck_moe.lists.plans import ListPlan, Operands, Sizes
from ck_moe.lists.portable import portable_kernel, sum_parts_kernel
from ck_moe.lists.repack import is_column_major, repacked
from ck_moe.lists.tiles import as_operand
from ck_moe.lists.upload import offset_from, upload


class Batch(NamedTuple):
    """The rows of a problem list that one launch walks. Its work is None if only the GPU can count it."""

    problems: torch.Tensor
    plan: ListPlan
    work: int | None


def run_matrices(
    a: Sequence[torch.Tensor], b: Sequence[torch.Tensor], out: torch.Tensor, starts: Sequence[int], parts: int | None
) -> None:
    """Each product goes to `out` from its start on, row-major. Groups with the same layouts share a launch."""
    device, itemsize = describe(out.device), a[0].itemsize
    # The longest tiles go first, so that the blocks finish together.
    groups = sorted((i for i in range(len(a)) if len(a[i]) and b[i].shape[1]), key=lambda i: -len(b[i]))
    if not groups:
        return
    given = [matrix for i in groups for matrix in (a[i], b[i])]
    # Tensor cores read fp8 only along K.
    transposed = [False, True] * len(groups) if itemsize == 1 else [is_column_major(matrix) for matrix in given]
    stored = repacked([matrix.T if flag else matrix for matrix, flag in zip(given, transposed, strict=True)])
    places = [
        (offset_from(a[0], matrix), *matrix.stride()[:: -1 if flag else 1])
        for matrix, flag in zip(stored, transposed, strict=True)
    ]
    kinds: dict[tuple[Operands, bool], list[Sizes]] = defaultdict(list)
    for at, i in enumerate(groups):
        (m, k), n = a[i].shape, b[i].shape[1]
        operands = Operands(itemsize, transposed[2 * at], transposed[2 * at + 1])
        kinds[operands, k > 0].append((m, n, k, *places[2 * at], *places[2 * at + 1], starts[i], n, 1))

    rows = [row for kind in kinds.values() for row in kind]
    problems, parts = upload(rows, out.device), parts or plans.choose_parts(rows, device)
    batches, first = [], 0
    for (operands, has_depth), kind in kinds.items():
        plan = plans.choose_tiles(kind, device, operands, parts) if has_depth else plans.SMALL  # TMA needs a K
        plan = replace(plans.fitted(plan, device, operands), repacked=plan.takes == "all")
        batches.append(Batch(problems[first : first + len(kind)], plan, plan.tiles(kind) * parts))
        first += len(kind)
    summing = plans.choose_sum(parts)
    _run(batches, Batch(problems, summing, summing.tiles(rows)), a[0], a[0], out, parts)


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
    chosen = [plans.choose_tiles([expected] * len(problems), device, operands, parts)]
    if chosen[0].takes == "tma":
        chosen.append(replace(plans.SMALL, takes="rest"))
    batches = [Batch(problems, plans.fitted(plan, device, operands), None) for plan in chosen]
    _run(batches, Batch(problems, plans.choose_sum(parts), None), a, b, out, parts)


def _run(
    batches: Sequence[Batch], summing: Batch, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, parts: int
) -> None:
    device = describe(out.device)
    a, b = as_operand(a), as_operand(b)
    sums = out if parts == 1 else out.new_empty(parts, out.numel(), dtype=torch.float32)
    for batch in batches:
        arguments = batch.problems, len(batch.problems), a, b, sums, parts, out.numel(), batch.plan
        grid, warps = batch.plan.grid(device, batch.work), batch.plan.warps
        if batch.plan.takes == "tma":
            # Triton asks an allocator for room for descriptors. In a copied context, the caller's own stays set.
            context = contextvars.copy_context()
            context.run(triton.set_allocator, lambda size, *_: out.new_empty(size, dtype=torch.uint8))
            kernel, registers = hopper.hopper_kernel, hopper.REGISTERS
            context.run(launch, kernel, grid, out.device, *arguments, num_warps=warps, maxnreg=registers)
        else:
            launch(portable_kernel, grid, out.device, *arguments, num_warps=warps, maxnreg=batch.plan.registers)
    if parts > 1:
        totals = summing.problems, len(summing.problems), sums, out, parts, out.numel(), summing.plan
        grid = summing.plan.grid(device, summing.work)
        launch(sum_parts_kernel, grid, out.device, *totals, num_warps=summing.plan.warps)
