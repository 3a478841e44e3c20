"""The batched experts' choice of plan, their scratch buffers and their three launches."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton

from ck_moe.batched_inputs import tile_and_quantize
from ck_moe.chain import take_rows
from ck_moe.epilogues import LayerRule
from ck_moe.grouped import Rows, run_grouped
from ck_moe.plans import GemmPlan, GroupedPlan, Problem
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
def choose_batched_plan(problem: Problem, expected_rows: int, arrives_quantized: bool) -> GroupedPlan:
    """What a layer would get whose routing gave each expert this many tokens."""
    alone = replace(problem, top_k=1, global_experts=problem.experts)
    for plan in runnable_plans(alone, max(_FEWEST_TOKENS, expected_rows * problem.experts)):
        if isinstance(plan, GroupedPlan) and (plan.quantize or not arrives_quantized):
            return replace(plan, keep=False)
    up, down = problem.packed_layouts
    gemms = GemmPlan(max(64, down.panel * up.halves), up.panel, stages=2), GemmPlan(64, down.panel, stages=2)
    return GroupedPlan(32, *gemms, quantize=True)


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
    if plan.quantize:
        source = Rows(x, x_scales), scale_strides, up.smoothing
        tile_and_quantize(table, counts, plan.tile, *source, inputs, problem.packed_layouts[0], expected_rows)
    else:
        tile_counts(table, counts, rows, plan.tile)
        inputs = Rows(x.flatten(0, 1))
    likely_tiles = min(len(table.tiles), problem.experts * triton.cdiv(2 * expected_rows, plan.tile))
    run_grouped(inputs, activated, experts, table, layer, plan, True, likely_tiles)
    run_grouped(activated, Rows(out.flatten(0, 1)), experts, table, layer, plan, False, likely_tiles)
