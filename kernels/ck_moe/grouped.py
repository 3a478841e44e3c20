"""Persistent grouped GEMMs over sorted slots. Up gathers token rows and activates; down scatters to slots."""

from typing import Any

import torch
import triton
import triton.language as tl

from ck_moe import grouped_hopper
from ck_moe.epilogues import LayerRule, finish_down, finish_up
from ck_moe.hopper import describe_rows
from ck_moe.launch import describe, launch
from ck_moe.layout import MatrixLayout, expert_matrix
from ck_moe.plans import GemmPlan
from ck_moe.primitives import below, narrow, start_next_kernel, wait_for_inputs
from ck_moe.sort import SortedSlots
from ck_moe.streaming import accumulate, split_halves, weight_rows
from ck_moe.tile_walk import load_work, weight_blocks


def run_grouped(
    inputs: torch.Tensor,
    weights: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    order: SortedSlots,
    layout: MatrixLayout,
    layer: LayerRule,
    plan: GemmPlan,
    tile: int,
    is_up: bool,
) -> None:
    """Up: token rows to rows in sorted order. Down: rows in sorted order to rows in slot order."""
    work = len(order.tiles) * triton.cdiv(layout.stored_rows, plan.rows)
    grid = (min(work, describe(inputs.device).processors * plan.blocks or work),)
    sources: tuple[Any, ...] = (inputs,)
    constants = layout, layer, plan, tile, out.shape[-1], is_up
    kernel = _grouped_kernel
    if plan.pipeline == "hopper":
        kernel = grouped_hopper.grouped_kernel
        rows = inputs if is_up else describe_rows(inputs, tile // 2, plan.depth)
        sources = describe_rows(weights, plan.rows, plan.depth), rows
    launch(kernel, grid, inputs.device, *sources, weights, bias, out, *order, *constants, num_warps=plan.warps)


@triton.jit
def _grouped_kernel(
    inputs: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    routing_weights: tl.tensor,
    tiles: tl.tensor,
    live_tiles: tl.tensor,
    claimed: tl.tensor,
    W: tl.constexpr,
    LAYER: tl.constexpr,
    PLAN: tl.constexpr,
    TILE: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    IS_UP: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = PLAN.rows // W.halves
    wait_for_inputs()
    start_next_kernel()
    tile_count = tl.load(live_tiles)
    for work in tl.range(
        tl.program_id(0), tile_count * weight_blocks(W.stored_rows, PLAN.rows), tl.num_programs(0), num_stages=1
    ):
        expert, start, count, block = load_work(tiles, tile_count, work, W, PLAN)
        place, live = start + tl.arange(0, TILE), tl.arange(0, TILE) < count
        slot = tl.load(slots + place, live, 0)
        routing_weight = tl.load(routing_weights + place, live, 0.0)[None, :]
        sources = inputs + (slot // LAYER.top_k if IS_UP else place).to(tl.int64) * (
            W.depth if IS_UP else W.padded_depth
        )
        targets = out + (place if IS_UP else slot).to(tl.int64) * OUT_WIDTH

        matrix = expert_matrix(weights, expert, W)
        rows, half = weight_rows(block * OUTPUTS, W, OUTPUTS)
        product = tl.zeros((PLAN.rows, TILE), tl.float32)
        for k in tl.range(0, W.depth, PLAN.depth, num_stages=PLAN.stages):
            product = accumulate(product, matrix, rows, half, sources, live, k, W, PLAN.depth)

        outputs = block * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
        if IS_UP:
            gate, up = split_halves(product, W)
            result = finish_up(gate, up, routing_weight, bias, expert, outputs, W, LAYER)
        else:
            result = finish_down(product, routing_weight, bias, True, expert, outputs, W, LAYER)
        inside = live[None, :] & below(outputs, OUT_WIDTH, OUTPUTS)
        tl.store(targets[None, :] + outputs, narrow(result, out.dtype.element_ty), inside)
