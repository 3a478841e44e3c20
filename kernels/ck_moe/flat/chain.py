"""The launches of a contiguous or masked flatmm."""

import functools
from typing import NamedTuple

import torch
import triton

from ck_moe import grouped_hopper
from ck_moe.flat.epilogue import Extras
from ck_moe.flat.hopper import hopper_kernel
from ck_moe.flat.plans import FlatPlan, FlatProblem
from ck_moe.flat.portable import portable_kernel
from ck_moe.flat.thin import thin_kernel
from ck_moe.flat.weights import flat_layout
from ck_moe.gemm_rule import GemmRule
from ck_moe.hopper import describe_rows
from ck_moe.launch import launch
from ck_moe.scratch import Scratch
from ck_moe.tile_table import ALIGNMENT, TileTable, tile_counts, tile_ids
from ck_moe.weights import Matrices


class FlatFacts(NamedTuple):
    problem: FlatProblem
    plan: FlatPlan


def _take_table(scratch: Scratch, problem: FlatProblem) -> TileTable:
    masked_tiles = problem.groups * triton.cdiv(problem.rows, ALIGNMENT)
    return TileTable.take(scratch, masked_tiles if problem.masked else problem.rows)


@functools.lru_cache(maxsize=4096)
def table_bytes(problem: FlatProblem) -> int:
    scratch = Scratch(torch.device("meta"))
    _take_table(scratch, problem)
    return scratch.used


def launch_flatmm(
    facts: FlatFacts,
    a: torch.Tensor,
    a_scales: torch.Tensor | None,
    values: torch.Tensor,
    scales: torch.Tensor | None,
    out: torch.Tensor,
    grouping: torch.Tensor,
    workspace: torch.Tensor | None,
    *extras: torch.Tensor | None,
) -> None:
    """`grouping` holds the counts of the masked form, or the ids of the contiguous one."""
    problem, (tile, plan, splits) = facts
    layout, quantized = flat_layout(problem.n, problem.k, a.dtype), a.dtype.itemsize == 1
    gemm = GemmRule(False, tile, problem.k, 1, problem.n, 0, quantized, decodes=False, keep=False, flat=True)
    words = values.view(torch.int32) if quantized else values
    blocks = triton.cdiv(layout.stored_rows, plan.rows)
    if plan.pipeline != "hopper":
        kernel, operands = portable_kernel, [a, a_scales, words, scales, out, Extras(*extras)]
        if plan.pipeline == "thin":
            kernel, operands = thin_kernel, [*operands, describe_rows(values, plan.rows, plan.depth)]
        groupings = (grouping, None) if problem.masked else (None, grouping)
        arguments = *operands, *groupings, problem.groups, problem.rows, splits, layout, plan, gemm, ALIGNMENT
        launch(kernel, (problem.owners * splits * blocks,), a.device, *arguments, num_warps=plan.warps)
        return
    table = _take_table(Scratch(a.device, workspace), problem)
    if problem.masked:
        tile_counts(table, grouping, problem.rows, tile)
    else:
        tile_ids(table, grouping, problem.groups)
    sources = grouped_hopper.describe_operands(a, Matrices(words, scales, None, None), layout, plan, gemm)
    arguments = *sources, a_scales, words, out, Extras(*extras), *table, problem.groups, layout, plan, gemm
    grid = (min(problem.device.processors, len(table.tiles) * blocks),)
    launch(hopper_kernel, grid, a.device, *arguments, **grouped_hopper.launch_options(plan, gemm))
