"""The shuffle at load, and every way that weights change afterwards."""

from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import direct
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.utils import weights_already_processed

from tests.plugin.bare_layer import DEVICE, LoadedLayer, build, call, inputs, load_matrices, process, random_weights

pytestmark = pytest.mark.usefixtures("config")

ALIGNED = {"hidden": 64, "intermediate": 32}
PADDED = {"hidden": 80, "intermediate": 24, "activation": "swigluoai", "has_bias": True}
_UNTIED = SimpleNamespace(word_embeddings_untied_by_checkpoint=False)  # stands in for a ModelConfig
layouts = pytest.mark.parametrize("options", [ALIGNED, PADDED], ids=["aligned", "padded-interleaved"])


def _addresses(runner):
    return {name: param.data_ptr() for name, param in runner.named_parameters()}


def _assert_like_a_fresh_load(runner, plain, options):
    fresh = LoadedLayer.of(build(**options), plain)
    for (name, param), other in zip(runner.named_parameters(), fresh.runner.parameters(), strict=True):
        assert torch.equal(param, other), name
    x, logits = inputs(1, hidden=options["hidden"])
    assert torch.equal(call(runner, x, logits), fresh(x, logits))


def test_aligned_weights_are_shuffled_where_they_lie():
    runner = build(**ALIGNED)
    before = _addresses(runner)
    LoadedLayer.of(runner)
    assert runner.routed_experts.w13_weight.ndim == runner.routed_experts.w2_weight.ndim == 4
    assert _addresses(runner) == before


@layouts
def test_processing_twice_and_rewrapping_change_nothing(options):
    layer = LoadedLayer.of(build(**options))
    for name in layer.plain:
        param = getattr(layer.runner.routed_experts, name)
        setattr(layer.runner.routed_experts, name, torch.nn.Parameter(param.data.clone(), requires_grad=False))
        param.data.fill_(torch.nan)
    process(layer.runner)
    _assert_like_a_fresh_load(layer.runner, layer.plain, options)


def _reload_directly(runner, plain):
    direct.begin_direct_reload(runner)
    load_matrices(runner, plain)
    direct.finish_direct_reload(runner, _UNTIED, DEVICE)


def _reload_layer_by_layer(runner, plain):
    reload.initialize_layerwise_reload(runner)
    load_matrices(runner, plain)
    reload.finalize_layerwise_reload(runner, _UNTIED)


@layouts
@pytest.mark.parametrize("route", [_reload_directly, _reload_layer_by_layer, load_matrices])
def test_a_reload_equals_a_fresh_load_at_the_same_addresses(options, route):
    runner = build(**options)
    first, second = random_weights(runner, seed=0), random_weights(runner, seed=1)
    with DEVICE:
        reload.record_metadata_for_reloading(runner)
    load_matrices(runner, first)
    process_weights_after_loading(runner, _UNTIED, DEVICE)
    addresses = _addresses(runner)
    for plain in (second, first):
        route(runner, plain)
        assert _addresses(runner) == addresses
        _assert_like_a_fresh_load(runner, plain, options)


@layouts
def test_one_expert_can_be_pushed_into_a_running_layer(options):
    runner = build(**options)
    plain, other = random_weights(runner, seed=0), random_weights(runner, seed=1)
    LoadedLayer.of(runner, plain)
    load_matrices(runner, other, experts=[5])
    for name in plain:
        plain[name][5] = other[name][5]
    _assert_like_a_fresh_load(runner, plain, options)


def test_a_whole_stack_can_be_pushed_into_a_running_layer():
    runner = build(**ALIGNED)
    plain, other = random_weights(runner, seed=0), random_weights(runner, seed=1)
    LoadedLayer.of(runner, plain)
    param = runner.routed_experts.w2_weight
    param.weight_loader(param, other["w2_weight"], "w2_weight", "w2", 0)
    _assert_like_a_fresh_load(runner, plain | {"w2_weight": other["w2_weight"]}, ALIGNED)


@pytest.mark.parametrize("name", ["w13_weight", "w2_weight", "w13_bias"])
def test_copying_plain_values_past_the_loader_fails(name):
    layer = LoadedLayer.of(build(**PADDED))
    with pytest.raises(RuntimeError, match="must match the size"):
        getattr(layer.runner.routed_experts, name).data.copy_(layer.plain[name])


def test_unprocessed_weights_are_never_run():
    with pytest.raises(RuntimeError, match="not yet processed"):
        build().routed_experts.quant_method.weights.experts()


def test_weights_shared_by_a_process_without_the_plugin_are_refused():
    with weights_already_processed(), pytest.raises(RuntimeError, match="prepared without ck-moe"):
        process(build())
