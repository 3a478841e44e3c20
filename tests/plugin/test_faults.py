"""Inputs on which other MoE layers have failed, through vLLM's runner."""

import pytest
import torch
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode

from ck_moe import Routing, reference
from tests.plugin.bare_layer import (
    DEVICE,
    EXPERTS,
    TOP_K,
    LoadedLayer,
    assert_as_promised,
    build,
    inputs,
    random_weights,
    router_options,
)
from tests.plugin.cases import ROUTERS

pytestmark = pytest.mark.usefixtures("config")

SIZES = {"hidden": 128, "intermediate": 128}


@pytest.mark.parametrize("mode", RoutedScaleMode)
@pytest.mark.parametrize("router", ["sigmoid-biased", "grouped-sigmoid"])
@pytest.mark.parametrize("captured", [False, True], ids=["fused", "ids-captured"])
def test_identical_experts_give_the_routed_scale_times_one_of_them_plus_the_shared_one(mode, router, captured):
    runner = build(shared_experts=torch.nn.Tanh(), routed_scale_mode=mode, **router_options(ROUTERS[router]), **SIZES)
    runner.router.set_capture_fn(len if captured else None)
    identical = {name: stack[:1].expand(EXPERTS, -1, -1) for name, stack in random_weights(runner).items()}
    layer, (x, logits) = LoadedLayer.of(runner, identical), inputs(4, SIZES["hidden"])
    only_the_first = torch.ones(4, 1, device=DEVICE), torch.zeros(4, 1, dtype=torch.int32, device=DEVICE)
    assert_as_promised(layer(x, logits), 2.5 * layer.expected(x, logits, only_the_first) + x.double().tanh())


@pytest.mark.parametrize("tokens", [4, 512])
@pytest.mark.parametrize("streams", [1, pytest.param(2, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("ready_made", [False, True], ids=["fused", "ready-made-ids"])
def test_an_identity_for_a_shared_expert_sees_inputs_that_nothing_wrote_to(monkeypatch, tokens, streams, ready_made):
    monkeypatch.setenv("VLLM_DISABLE_SHARED_EXPERTS_STREAM", str(int(streams == 1)))
    monkeypatch.setenv("VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD", str(tokens))
    x, logits = inputs(tokens, SIZES["hidden"])
    weights, ids = reference.route(logits, Routing(TOP_K))
    routes = weights.float(), ids.int()
    routing = (lambda **_: routes) if ready_made else None
    layer = LoadedLayer.of(build(shared_experts=torch.nn.Identity(), custom_routing_function=routing, **SIZES))
    order = layer.runner.shared_experts._determine_shared_experts_order(x)
    assert (order.name == "MULTI_STREAM_OVERLAPPED") == (streams == 2)

    given = x, logits, *routes, *layer.runner.parameters()
    originals, expected = [tensor.clone() for tensor in given], layer.expected(x, logits) + x
    assert_as_promised(layer(x, logits), expected)
    assert all(map(torch.equal, given, originals))
