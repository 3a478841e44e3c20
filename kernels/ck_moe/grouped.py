"""Persistent grouped GEMMs over sorted slots. Up gathers token rows and activates; down scatters to slots."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ck_moe import grouped_hopper
from ck_moe.epilogues import LayerRule, finish_down, finish_up, load_biases, load_routing_weights, store_results
from ck_moe.gemm_rule import GemmRule
from ck_moe.launch import describe, launch
from ck_moe.layout import swap_digits
from ck_moe.plans import GroupedPlan
from ck_moe.primitives import below, start_next_kernel, wait_for_inputs
from ck_moe.quantize import quantize, smooth, store_scales
from ck_moe.sort import SortedSlots
from ck_moe.streaming import accumulate, gate_and_up, weight_rows
from ck_moe.tile_table import TileTable
from ck_moe.tile_walk import load_work, weight_blocks
from ck_moe.weights import Experts


class Rows(NamedTuple):
    """A GEMM's input or output. If it is quantized, it has a scale for each panel of each row."""

    values: torch.Tensor
    scales: torch.Tensor | None = None


def run_grouped(
    inputs: Rows,
    out: Rows,
    experts: Experts,
    order: SortedSlots | TileTable,
    layer: LayerRule,
    plans: GroupedPlan,
    is_up: bool,
    likely_tiles: int | None = None,
) -> None:
    """Up: token rows to rows in sorted order. Down: rows in sorted order to rows in slot order.

    With a bare table, rows stay where they are. `likely_tiles` sizes the grid; any number gives the same result.
    """
    slots, routing_weights = order[:2] if isinstance(order, SortedSlots) else (None, None)
    matrices, layout = (experts.up, experts.up_layout) if is_up else (experts.down, experts.down_layout)
    plan, device = plans.up if is_up else plans.down, out.values.device
    gemm = GemmRule(
        is_up,
        plans.tile,
        input_width=inputs.values.shape[-1],
        slots_per_input=1 if slots is None else len(slots) // len(inputs.values),
        output_width=out.values.shape[-1],
        output_panel=0 if out.scales is None else experts.down_layout.panel,
        quantized=plans.quantize,
        decodes=layout.packed and not plans.quantize,
        keep=plans.keep and not is_up,
    )
    work = (likely_tiles or len(order.tiles)) * triton.cdiv(layout.stored_rows, plan.rows)
    grid = (min(work, describe(device).processors * plan.blocks or work),)
    sources: tuple[Any, ...] = inputs.values, matrices.scales, matrices.smoothing if is_up else None
    kernel, options = _grouped_kernel, {}
    if plan.pipeline == "hopper":
        kernel = grouped_hopper.grouped_kernel
        sources = grouped_hopper.describe_operands(inputs.values, matrices, layout, plan, gemm)
        options = grouped_hopper.launch_options(plan, gemm)
    epilogue = matrices.bias, experts.w2_smoothing if is_up else None, *out
    rows = slots, routing_weights, order.tiles, order.live_tiles, order.claimed
    arguments = *sources, inputs.scales, matrices.values, *epilogue, *rows, layout, layer, plan, gemm
    launch(kernel, grid, device, *arguments, num_warps=plan.warps, **options)


@triton.jit
def _grouped_kernel(
    inputs: tl.tensor,
    scales: tl.tensor,
    smoothing: tl.tensor,
    input_scales: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out_smoothing: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    slots: tl.tensor,
    routing_weights: tl.tensor,
    tiles: tl.tensor,
    live_tiles: tl.tensor,
    claimed: tl.tensor,
    W: tl.constexpr,
    LAYER: tl.constexpr,
    PLAN: tl.constexpr,
    GEMM: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = PLAN.rows // W.halves
    wait_for_inputs()
    start_next_kernel()
    tile_count = tl.load(live_tiles)
    for work in tl.range(
        tl.program_id(0), tile_count * weight_blocks(W.stored_rows, PLAN.rows), tl.num_programs(0), num_stages=1
    ):
        expert, start, count, block = load_work(tiles, tile_count, work, W, PLAN)
        place, live = start + tl.arange(0, GEMM.tile), tl.arange(0, GEMM.tile) < count
        slot = place if slots is None else tl.load(slots + place, live, 0)
        routing_weight = load_routing_weights(routing_weights, place[None, :], live[None, :])
        source = (slot // GEMM.slots_per_input if GEMM.is_up else place).to(tl.int64)
        target = (place if GEMM.is_up else slot).to(tl.int64)

        lines = weight_rows(block * OUTPUTS, W, OUTPUTS)
        product = tl.zeros((PLAN.rows, GEMM.tile), tl.float32)
        for k in tl.range(0, W.depth, PLAN.depth, num_stages=PLAN.stages):
            product = accumulate(
                product, (weights, scales, smoothing), expert, lines, (inputs, input_scales, source, live), k,
                W, GEMM.input_width, PLAN.depth,
            )  # fmt: skip

        outputs = block * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
        biases = load_biases(bias, expert, outputs, True, W)
        if GEMM.is_up:
            gate, up = gate_and_up(product, W)
            result = finish_up(gate, up, routing_weight, biases, W, LAYER)
            result = smooth(result, out_smoothing, expert, outputs, W.rows)
        else:
            result = finish_down(product, routing_weight, biases, W, LAYER)
        if out_scales is not None:
            codes, scale = quantize(result.T, out.dtype.element_ty, GEMM.output_panel)
            store_scales(out_scales, scale, target[:, None], live[:, None], block, tl.arange(0, scale.shape[1]), GEMM)
            result = codes.T
        if out_scales is not None or W.feeds_strips:
            outputs = swap_digits(outputs)
        inside = live[None, :] & below(outputs, GEMM.output_width, OUTPUTS)
        store_results(out + target[None, :] * GEMM.output_width + outputs, result, inside, GEMM.keep)
