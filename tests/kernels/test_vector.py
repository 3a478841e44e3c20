"""The matrix-vector path on quantized weights. With 16-bit ones, it takes every test that has the `plan` fixture."""

import math
from dataclasses import replace

import pytest
import torch

from ck_moe import Routing, reference
from ck_moe.plans import ProductPlan, VectorPlan
from ck_moe.rule_vector import vector_plan
from tests.kernels import plans
from tests.kernels.layers import ODD_COUNTS, Layer, assert_accurate, assert_same_bits, normal
from tests.kernels.quantized_layers import ONE_OF_EACH, SCHEMES, QuantizedLayer, to_expert
from tests.kernels.test_on_gpu import assert_replays
from tests.kernels.test_quantized_exact import assert_exact, integer_layer

pytestmark = plans.ON_HOPPER

WIDE = VectorPlan(ProductPlan(64, 512, 4), ProductPlan(32, 512, 8))


@pytest.mark.parametrize("name", SCHEMES)
def test_each_scheme_with_odd_sizes_biases_and_an_expert_map(device, name):
    """Both sizes end inside a step. What is read past an expert's edges comes from neighbours with wild scales."""
    sizes = {"experts": 5, "hidden": 608, "intermediate": 176}
    layer = QuantizedLayer.random(device, name, activation="swigluoai", bias=True, **sizes)
    for scales in (layer.w13.scales, layer.w2.scales):
        scales[::2] = {"mxfp4": 160, "bf12": 239}.get(name, torch.nan)
    expert_map = torch.tensor([3, -1, 1, -1, -1], dtype=torch.int32, device=device)
    layer.check(*layer.batch(7, top_k=3), expert_map, plan=plans.VECTOR)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_integers_are_exact_over_many_steps(device, name):
    assert_exact(
        integer_layer(device, SCHEMES[name], experts=2, hidden=1280, intermediate=768, activation="relu2"), WIDE, 3
    )


@pytest.mark.parametrize("name", ["fp8-block", "int4"])
def test_rows_of_zero_nan_and_infinity(device, name):
    layer = QuantizedLayer.random(device, name)
    x = layer.input(4)
    clean = layer.check(x, *to_expert(0, x), plan=plans.VECTOR)
    x[1], x[2], x[3] = 0, math.nan, math.inf
    out = layer.run(x, *to_expert(0, x), plan=plans.VECTOR)
    assert_same_bits(out[0], clean[0])
    assert (out[1] == 0).all()
    assert not out[2:].isfinite().any()


@pytest.mark.parametrize("routed", [False, True])
def test_a_graph_of_layers_replays(device, routed):
    layer = QuantizedLayer.random(device, "mxfp4", bias=True, activation="swigluoai")
    assert_replays(layer.prepare(), 1, replace(plans.VECTOR, routed=routed))


@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), ODD_COUNTS)
def test_both_kernels_choose_the_same_experts_among_ties(device, experts, top_k, weight_on_input):
    layer, routing = Layer.random(device, experts, 32, 32), Routing(top_k, renormalize=weight_on_input)
    x, logits = layer.input(9), normal(9, experts, device=device).round()
    plan = vector_plan(layer.prepare().problem(top_k))
    out = layer.run_routed(x, logits, routing, plan=plan, weight_on_input=weight_on_input)
    assert_accurate(out, layer.expected(x, *reference.route(logits, routing), weight_on_input=weight_on_input))
