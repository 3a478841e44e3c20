"""The launches of one MoE call, and the scratch buffers that pass between them."""

import functools
from typing import Any, NamedTuple

import torch
import triton

from ck_moe.combine import combine
from ck_moe.epilogues import LayerRule
from ck_moe.grouped import Rows, run_grouped
from ck_moe.one_kernel import run_one_kernel
from ck_moe.packed import PackedLayout
from ck_moe.plans import GroupedPlan, OneKernelPlan, Plan, Problem, VectorPlan, routes_inside
from ck_moe.routing import RoutingCall, RoutingRule
from ck_moe.scratch import Scratch
from ck_moe.sort import InputsToQuantize, SortBuffers, sort_into
from ck_moe.vector import run_vectors
from ck_moe.weights import Experts, Matrices, layouts


class CallFacts(NamedTuple):
    """All but the tensors that the launches depend on."""

    problem: Problem
    layer: LayerRule
    plan: Plan
    routing: RoutingRule | None  # None when the caller brings weights and ids
    experts_type: type[Experts]


class Routes(NamedTuple):
    """Either the first two, or logits with what else the routing has."""

    weights: torch.Tensor | None = None
    ids: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    padding: torch.Tensor | None = None


class _Buffers(NamedTuple):
    weights: torch.Tensor  # [T, top_k]
    ids: torch.Tensor
    parts: torch.Tensor  # [T, top_k, slices, H]; for a VectorPlan, the activations [T, top_k, I]
    sort: SortBuffers | None = None
    activated: Rows | None = None  # [T * top_k, padded I], in sorted order
    inputs: Rows | None = None  # x, when it is quantized

    @classmethod
    def take(cls, scratch: Scratch, problem: Problem, tokens: int, plan: Plan) -> "_Buffers":
        top_k, dtype = problem.top_k, problem.dtype
        routes = scratch.take(torch.float32, tokens, top_k), scratch.take(torch.int32, tokens, top_k)
        if isinstance(plan, VectorPlan):
            return cls(*routes, scratch.take(dtype, tokens, top_k, problem.intermediate))
        if isinstance(plan, OneKernelPlan):
            slices = triton.cdiv(problem.intermediate, plan.slice)
            # A whole expert's output may be rounded, as vLLM does; pieces of its sum may not.
            parts = scratch.take(dtype if slices == 1 else torch.float32, tokens, top_k, slices, problem.hidden)
            return cls(*routes, parts)
        slots, parts = tokens * top_k, scratch.take(dtype, tokens, top_k, 1, problem.hidden)
        sort = SortBuffers.take(scratch, slots, problem.experts, plan.tile)
        return cls(
            *routes, parts, sort, *take_rows(scratch, problem, plan, slots if problem.smoothed else tokens, slots)
        )


def take_rows(
    scratch: Scratch, problem: Problem, plan: GroupedPlan, inputs: int, slots: int
) -> tuple[Rows, Rows | None]:
    """Room for the activations between the GEMMs, and for the input if it is quantized."""
    if plan.quantize:
        up, down = problem.packed_layouts
        quantized = _quantized_rows(scratch, inputs, up)
        return _quantized_rows(scratch, slots, down), quantized
    width = layouts(problem.hidden, problem.intermediate, problem.gated, problem.scheme)[1].padded_depth
    return Rows(scratch.take(problem.dtype, slots, width)), None


def _quantized_rows(scratch: Scratch, rows: int, reader: PackedLayout) -> Rows:
    codes = scratch.take(reader.values_dtype, rows, reader.padded_depth)
    return Rows(codes, scratch.take(torch.float32, rows, reader.panels))


@functools.lru_cache(maxsize=4096)
def scratch_bytes(problem: Problem, tokens: int, plan: Plan) -> int:
    scratch = Scratch(torch.device("meta"))
    _Buffers.take(scratch, problem, tokens, plan)
    return scratch.used


def launch_layer(
    facts: CallFacts,
    x: torch.Tensor,
    out: torch.Tensor,
    workspace: torch.Tensor,
    expert_map: torch.Tensor | None,
    *tensors: Any,
) -> None:
    """`tensors` are the up matrices, the down matrices and the routes, field by field."""
    problem, layer, plan, rule, experts_type = facts
    up, down, routes = Matrices(*tensors[:4]), Matrices(*tensors[4:8]), Routes(*tensors[8:])
    experts = experts_type.of(up, down, problem.hidden, problem.intermediate, layer.activation, problem.scheme)
    buffers = _Buffers.take(Scratch(x.device, workspace), problem, len(x), plan)
    weights = buffers.weights if routes.weights is None else routes.weights
    ids = buffers.ids if routes.ids is None else routes.ids

    routing = None
    if rule is not None:
        assert routes.logits is not None
        routing = RoutingCall(routes.logits, routes.bias, routes.padding, rule)
        if not routes_inside(plan, len(x)):
            routing.run(weights, ids)
            routing = None

    if isinstance(plan, VectorPlan):
        run_vectors(x, experts, (weights, ids, expert_map), routing, buffers.parts, out, layer, plan)
        return
    if isinstance(plan, OneKernelPlan):
        run_one_kernel(x, experts, weights, ids, expert_map, routing, buffers.parts, layer, plan)
        shuffled = plan.pipeline == "hopper" and problem.scheme is None
        combine(buffers.parts, None, ids, expert_map, out, layer, shuffled)
        return

    assert buffers.sort is not None
    assert buffers.activated is not None
    # The quantized GEMMs have no registers to spare for routing weights.
    early, late = (weights, None) if problem.scheme is None or layer.weight_on_input else (None, weights)
    inputs, to_quantize = buffers.inputs or Rows(x), None
    if inputs.scales is not None:
        to_quantize = InputsToQuantize(x, up.smoothing, inputs.values, inputs.scales, problem.packed_layouts[0])
    order = sort_into(buffers.sort, ids, early, expert_map, problem.experts, plan.tile, to_quantize)
    run_grouped(inputs, buffers.activated, experts, order, layer, plan, is_up=True)
    run_grouped(buffers.activated, Rows(buffers.parts), experts, order, layer, plan, is_up=False)
    combine(buffers.parts, late, ids, expert_map, out, layer, plan.quantize and plan.down.pipeline == "hopper")
