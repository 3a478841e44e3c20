"""The batched experts' choice of plan, their scratch buffers and their three launches."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton

from ck_moe.batched_inputs import tile_and_convert
from ck_moe.chain import take_rows
from ck_moe.epilogues import LayerRule
from ck_moe.grouped import Rows, run_grouped
from ck_moe.plans import GroupedPlan, Problem
from ck_moe.rule_of_thumb import runnable_plans
from ck_moe.scratch import Scratch
from ck_moe.tile_table import TileTable, tile_counts
from ck_moe.weights import Experts, Matrices

EXPECTED_ROWS = tuple(2**power for power in range(13))  # a hint is rounded up to one of these
_FEWEST_TOKENS = 17  # below this the rules of thumb think of the one-kernel form


class BatchedFacts(NamedTuple):
    problem: Problem
    layer: LayerRule
    plan: GroupedPlan
    expected_rows: int
    scale_strides: tuple[int, ...]
    experts_type: type[Experts]


@functools.cache
def choose_batched_plan(problem: Problem, expected_rows: int) -> GroupedPlan:
    """What a layer would get whose routing gave each expert this many tokens."""
    alone = replace(problem, top_k=1, global_experts=problem.experts)
    plans = runnable_plans(alone, max(_FEWEST_TOKENS, expected_rows * problem.experts))
    # Quantizing takes blocks of 256 weight rows, and a small layer has too few of those to fill memory.
    blocks = problem.experts * triton.cdiv(problem.intermediate * (1 + problem.gated), 256)
    starved = expected_rows <= 16 and 4 * blocks <= problem.device.processors
    chosen = next(plan for plan in plans if isinstance(plan, GroupedPlan) and not (plan.quantize and starved))
    return replace(chosen, keep=False)


def _take_buffers(scratch: Scratch, problem: Problem, rows: int, plan: GroupedPlan) -> tuple[TileTable, Any, Any]:
    table = TileTable.take(scratch, problem.experts * triton.cdiv(rows, plan.tile))
    return table, *take_rows(scratch, problem, plan, problem.experts * rows, problem.experts * rows)


@functools.lru_cache(maxsize=4096)
def batched_scratch_bytes(problem: Problem, rows: int, plan: GroupedPlan) -> int:
    scratch = Scratch(torch.device("meta"))
    _take_buffers(scratch, problem, rows, plan)
    return scratch.used


def launch_batched(
    facts: BatchedFacts,
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    counts: torch.Tensor,
    out: torch.Tensor,
    workspace: torch.Tensor,
    *tensors: Any,
) -> None:
    """`tensors` are the up and the down matrices, field by field."""
    problem, layer, plan, expected_rows, scale_strides, experts_type = facts
    up, down, rows = Matrices(*tensors[:4]), Matrices(*tensors[4:]), x.shape[1]
    experts = experts_type.of(up, down, problem.hidden, problem.intermediate, layer.activation, problem.scheme)
    table, activated, inputs = _take_buffers(Scratch(x.device, workspace), problem, rows, plan)
    results = Rows(out.flatten(0, 1))
    if plan.quantize or x_scales is not None:
        inputs = inputs or results  # widened rows can wait where their results will go
        source = Rows(x, x_scales), scale_strides, up.smoothing
        tile_and_convert(table, counts, plan.tile, *source, inputs, problem.packed_layouts[0], expected_rows)
    else:
        tile_counts(table, counts, rows, plan.tile)
        inputs = Rows(x.flatten(0, 1))
    likely_tiles = min(len(table.tiles), problem.experts * triton.cdiv(2 * expected_rows, plan.tile))
    run_grouped(inputs, activated, experts, table, layer, plan, True, likely_tiles)
    run_grouped(activated, results, experts, table, layer, plan, False, likely_tiles)
