"""Accuracy of each quantized format on each path, over sizes and options."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ck_moe import Routing, reference
from tests.kernels import plans
from tests.kernels.layers import assert_same_bits, examples, normal
from tests.kernels.quantized_layers import ONE_OF_EACH, SCHEMES, QuantizedLayer, on_each_path

EIGHT_BIT = [name for name, scheme in SCHEMES.items() if scheme.bits == 8]


@on_each_path(*SCHEMES)
def test_each_scheme(device, name, path):
    layer = QuantizedLayer.random(device, name)
    few = path == "one-kernel"
    for tokens in (1, 5, 16 if few else 300) if device.type == "cuda" else (16 if few else 40,):
        layer.check(*layer.batch(tokens), plan=path)


@pytest.mark.parametrize("name", EIGHT_BIT)
def test_quantized_activations_are_as_exact_as_the_checkpoint_asks(device, name):
    layer = QuantizedLayer.random(device, name)
    batch = layer.batch(128)
    error = reference.relative_error(layer.run(*batch, plan="quantizing"), layer.expected(*batch))
    assert error.overall <= 1.1 * layer.error_asked_for(*batch).overall


@pytest.mark.gpu
@on_each_path(*ONE_OF_EACH)
def test_the_portable_kernels_on_a_gpu(device, name, path):
    layer = QuantizedLayer.random(device, name)
    layer.check(*layer.batch(16), plan=plans.fitted(path, layer.problem(), ["portable"]))


@on_each_path("fp8-block", "int4-32-zeros", "mxfp4", "bf12")
def test_odd_sizes_with_biases_and_an_expert_map(device, name, path):
    """Both sizes end inside a block. What is read past an expert's edges comes from neighbours with wild scales."""
    layer = QuantizedLayer.random(
        device, name, experts=5, hidden=352, intermediate=176, activation="swigluoai", bias=True
    )
    for scales in (layer.w13.scales, layer.w2.scales):
        scales[::2] = {"mxfp4": 160, "bf12": 239}.get(name, torch.nan)
    expert_map = torch.tensor([3, -1, 1, -1, -1], dtype=torch.int32, device=device)
    layer.check(*layer.batch(7, top_k=3), expert_map, plan=path)


@on_each_path("fp8-channel", "int4")
def test_gate_only_with_the_weight_on_the_input(device, name, path):
    layer = QuantizedLayer.random(device, name, hidden=192, intermediate=320, activation="gelu_no_mul", bias=True)
    layer.check(*layer.batch(9), plan=path, weight_on_input=True)


@on_each_path("int8")
def test_smooth_quant(device, name, path):
    """Each expert has factors of its own, so a token is quantized once for each of its experts."""
    layer = QuantizedLayer.random(device, name, smoothed=True, intermediate=176)
    x, weights, ids = layer.batch(16)
    ids[3, 0], ids[5, 1] = -1, 99
    layer.check(x, weights, ids, plan=path)


def test_smoothing_tames_an_outlier_column_before_it_is_quantized(device):
    layer = QuantizedLayer.random(device, "int8", smoothed=True, intermediate=176)
    x, weights, ids = layer.batch(16)
    x[:, 5] *= 1024
    layer.w13.smoothing[:, 5] /= 1024
    error = reference.relative_error(layer.run(x, weights, ids, plan="quantizing"), layer.expected(x, weights, ids))
    assert error.overall < 0.04  # Quantized first, the other columns of its group would all round to zero.


@on_each_path("fp8-block")
def test_fused_moe_equals_route_then_fused_experts(device, name, path):
    layer, routing = QuantizedLayer.random(device, name), Routing(2)
    for tokens in (plans.ROUTED_INSIDE, plans.ROUTED_INSIDE + 1):
        x, logits = layer.input(tokens), normal(tokens, layer.count, device=device)
        assert_same_bits(layer.run_routed(x, logits, routing, plan=path), layer.check(x, *routing(logits), plan=path))


@pytest.mark.parametrize("slots", [plans.SORT_EDGES[0], plans.SORT_EDGES[-1]])
@pytest.mark.parametrize("smoothed", [False, True])
def test_each_form_of_the_sort_quantizes_the_inputs(device, slots, smoothed):
    layer = QuantizedLayer.random(device, "int8", smoothed=smoothed, hidden=64, intermediate=64)
    layer.check(*layer.batch(slots // 4 + 1, top_k=4), plan=replace(plans.GROUPED_WIDE, quantize=True))


@pytest.mark.parametrize("name", ["fp8-block", "int4"])
def test_the_library_finds_a_plan_for_sizes_that_the_hopper_kernels_refuse(device, name):
    layer = QuantizedLayer.random(device, name, hidden=150, intermediate=88, bias=True)
    for tokens in (1, 70):
        layer.check(*layer.batch(tokens), plan=None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="each example would be compiled")
@examples(20)
@given(st.data())
def test_random_schemes_and_shapes(device, data):
    torch.manual_seed(0)
    scheme = data.draw(st.sampled_from(list(SCHEMES.values())))
    path = data.draw(st.sampled_from(plans.paths(scheme)))
    step = 1 if scheme.bits == 8 else 2
    hidden, intermediate = (step * data.draw(st.integers(48 // step, 300 // step)) for _ in range(2))
    sizes = {"experts": 2, "hidden": hidden, "intermediate": intermediate, "bias": data.draw(st.booleans())}
    smoothed = scheme.format == "int8" and data.draw(st.booleans())
    layer = QuantizedLayer.random(device, scheme, smoothed, **sizes)
    layer.check(*layer.batch(data.draw(st.integers(1, 16)), data.draw(st.integers(1, 2))), plan=path)
