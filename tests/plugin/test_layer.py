"""What a layer computes through vLLM's runner, against float64."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.router import base_router

import ck_moe
from ck_moe import launch, reference
from tests.plugin.bare_layer import (
    DEVICE,
    EXPERTS,
    TOP_K,
    LoadedLayer,
    as_rank,
    assert_as_promised,
    build,
    inputs,
    random_weights,
    router_options,
)
from tests.plugin.cases import ACTIVATIONS, LOUD, ROUTERS
from vllm_ck_moe.activations import ActivationSpec
from vllm_ck_moe.report import describe_layer

pytestmark = pytest.mark.usefixtures("config")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    options, activation = ACTIVATIONS[name]
    layer, (x, logits) = LoadedLayer.of(build(**options)), inputs(2, std=LOUD)
    expected = layer.expected(x, logits, activation=activation, interleaved=name == "swigluoai")
    assert_as_promised(layer(x, logits), expected)


def test_every_activation_of_vllm_is_known():
    for name in MoEActivation:
        assert ActivationSpec(name.value, limit=7.0, situ_beta=1.0).resolve().gated == name.is_gated


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [1, 70])
def test_sizes_that_fit_no_tile(dtype, tokens):
    layer = LoadedLayer.of(build(hidden=80, intermediate=88, params_dtype=dtype))
    x, logits = inputs(tokens, hidden=80, dtype=dtype)
    assert_as_promised(layer(x, logits), layer.expected(x, logits))


class _WorkOnTensors(TorchDispatchMode):
    """Collects the torch ops that would launch something: all but views and uninitialised allocations."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not (op.is_view or "empty" in op.name() or getattr(result, "is_meta", False)):
            self.ops.append(op.name())
        return result


@pytest.mark.parametrize("tokens", [1, 70])
def test_the_ordinary_case_launches_nothing_but_fused_moe(tokens):
    layer = LoadedLayer.of(build(**router_options(ROUTERS["grouped-sigmoid"])))
    layer.runner._forward_entry = lambda *args: layer.runner._forward_impl(*args[:4])  # the op would hide its inside
    x, logits = inputs(tokens)
    padding = torch.zeros(tokens, dtype=torch.bool, device=DEVICE)
    with launch.recording(launch.describe(DEVICE)) as ours, _WorkOnTensors() as work:
        layer(x, logits, padding)
    with launch.recording(launch.describe(DEVICE)) as alone:
        experts = layer.runner.routed_experts.quant_method.weights.experts()
        ck_moe.fused_moe(x, experts, logits, layer.runner.fused_routing(), padding=padding)
    assert work.ops == []
    assert [entry.kernel.fn for entry in ours] == [entry.kernel.fn for entry in alone] != []


@pytest.mark.parametrize("mode", RoutedScaleMode)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_routed_scale_is_applied_once_beside_a_shared_expert(mode, dtype):
    options = router_options(ROUTERS["sigmoid-biased"])
    runner = build(shared_experts=torch.nn.Identity(), routed_scale_mode=mode, params_dtype=dtype, **options)
    layer, (x, logits) = LoadedLayer.of(runner), inputs(3, dtype=dtype)
    routing = ck_moe.Routing(TOP_K, "sigmoid", bias=options["e_score_correction_bias"])
    expected = 2.5 * layer.expected(x, logits, reference.route(logits, routing)) + x
    if mode is RoutedScaleMode.OUTPUT_FP16_GUARD and dtype == torch.float16:
        expected /= 2.5  # the model's decoder layer makes up for it
    assert_as_promised(layer(x.clone(), logits), expected)


def _top_1_then_sigmoid(hidden_states, gating_output, topk, renormalize):
    scores, ids = gating_output.topk(topk)
    return scores.sigmoid(), ids


def test_a_models_own_routing_function_with_the_weight_on_the_input():
    runner = build(top_k=1, custom_routing_function=_top_1_then_sigmoid, apply_router_weight_on_input=True)
    layer, (x, logits) = LoadedLayer.of(runner), inputs(5)
    report = describe_layer(runner)
    assert (report.experts, report.routing) == (True, False)
    expected = layer.expected(x, logits, _top_1_then_sigmoid(x, logits, 1, False), weight_on_input=True)
    assert_as_promised(layer(x, logits), expected)


@pytest.mark.parametrize("captured", [False, True], ids=["fused", "ids-captured"])
def test_padding_rows_are_zero_and_harm_no_other(captured):
    layer, (x, logits), seen = LoadedLayer.of(build(apply_router_weight_on_input=True)), inputs(4), []
    if captured:
        layer.runner.router.set_capture_fn(seen.append)
    assert describe_layer(layer.runner).fused != captured
    expected = layer.expected(x, logits, weight_on_input=True)
    x[2:], logits[2:], expected[2:] = torch.nan, torch.nan, 0
    assert_as_promised(layer(x, logits, padding=torch.arange(4, device=DEVICE) >= 2), expected)
    assert [ids[2:].tolist() for ids in seen] == captured * [[[-1, -1], [-1, -1]]]


@pytest.mark.parametrize("captured", [False, True], ids=["fused", "ids-captured"])
def test_no_tokens(captured):
    layer = LoadedLayer.of(build())
    layer.runner.router.set_capture_fn(len if captured else None)
    x, logits = inputs(0)
    assert layer(x, logits).shape == x.shape


@pytest.mark.parametrize("captured", [False, True], ids=["fused", "ids-captured"])
def test_each_expert_parallel_rank_computes_its_own_experts(monkeypatch, captured):
    whole, (x, logits) = LoadedLayer.of(build()), inputs(5)
    total = torch.zeros_like(x, dtype=torch.float64)
    for rank in range(2):
        as_rank(monkeypatch, use_ep=True, ep_size=2, ep_rank=rank)
        layer = LoadedLayer.of(build(), {name: tensor.chunk(2)[rank] for name, tensor in whole.plain.items()})
        layer.runner.router.set_capture_fn(len if captured else None)
        total += layer(x, logits)
    assert_as_promised(total, whole.expected(x, logits))


def test_load_balancing_remaps_ids_and_moves_whole_experts(monkeypatch):
    """The balancer copies expert 0 into a redundant slot and sends its tokens there."""
    options = {"activation": "swigluoai", "has_bias": True}
    runner = build(enable_eplb=True, num_redundant_experts=1, **options)
    layer, (x, logits) = LoadedLayer.of(runner, random_weights(runner)), inputs(12)
    for rows in runner.get_expert_weights():
        rows[EXPERTS], rows[0] = rows[0].clone(), torch.nan
    tables = dict.fromkeys(["expert_load_view", "logical_to_physical_map", "logical_replica_count"], torch.empty(0))
    runner.router.eplb_state = SimpleNamespace(**tables, should_record_tensor=1, num_unpadded_tokens_tensors=[1])
    remap = lambda topk_ids, **_: topk_ids.masked_fill(topk_ids == 0, EXPERTS)  # noqa: E731
    monkeypatch.setattr(base_router, "eplb_map_to_physical_and_record", remap)
    assert (logits.topk(TOP_K).indices == 0).any()
    expected = layer.expected(x, logits, activation=ACTIVATIONS["swigluoai"][1], interleaved=True)
    assert_as_promised(layer(x, logits), expected)
