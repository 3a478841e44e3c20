"""Quantized weights after the first load: reloads, pushes and load balancing."""

import itertools

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.model_executor.utils import kernel_parameters

from tests.plugin.bare_layer import build, process, quant_config
from tests.plugin.checkpoints import CASES
from tests.plugin.loaded_model import LoadedModel, engine_config

pytestmark = [pytest.mark.usefixtures("config"), pytest.mark.xdist_group("checkpoints")]

PUSHED = ["fp8-partial-blocks", "compressed-fp8-static", "int8", "gpt-oss", "mxfp4"]
NOT_PUSHED = ["online-fp8", "int4-zeros", "gptq", "gptq-biases", "awq", "awq-wna16"]


@pytest.fixture
def load(checkpoints):
    return lambda name, seed=0, **options: LoadedModel.of(
        engine_config(checkpoints(name, seed).folder, **CASES[name].options | options)
    )


def _snapshot(model):
    return {name: param.clone() for name, param in kernel_parameters(model.layer).items()}


def _assert_same(model, expected):
    torch.testing.assert_close(_snapshot(model), expected, rtol=0, atol=0)


def _addresses(model):
    return {name: param.data_ptr() for name, param in model.layer.named_parameters()}


def _reload(model, checkpoint):
    with set_current_vllm_config(model.config):
        reload_weights_from_iterator(model.config, model.model, checkpoint.tensors().items(), True)


# vLLM's own loader cannot take compressed-tensors' input scales layer by layer.
RELOADS = sorted(
    set(itertools.product(PUSHED + NOT_PUSHED, ["auto", "layerwise"])) - {("compressed-fp8-static", "layerwise")}
)


@pytest.mark.parametrize(("name", "mode"), RELOADS)
def test_a_reload_equals_a_fresh_load_at_the_same_addresses(checkpoints, load, monkeypatch, name, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    model = load(name)
    assert reloads_directly(model.model) == (mode == "auto" and not name.startswith("online"))
    fresh, addresses = [_snapshot(model), _snapshot(load(name, seed=1))], _addresses(model)
    for seed in (1, 0):
        _reload(model, checkpoints(name, seed))
        process(model.runner)  # a second time
        assert _addresses(model) == addresses
        _assert_same(model, fresh[seed])


@pytest.mark.parametrize("name", ["fp8-block", "gptq", "gpt-oss"])
def test_real_weights_can_follow_dummy_ones(checkpoints, load, name):
    model = load(name, load_format="dummy")
    _reload(model, checkpoints(name))
    _assert_same(model, _snapshot(load(name)))


@pytest.mark.parametrize("name", PUSHED)
def test_weights_can_be_pushed_into_a_running_model(checkpoints, load, name):
    model = load(name)
    addresses = _addresses(model)
    model.model.load_weights(checkpoints(name, seed=1).tensors().items())
    assert _addresses(model) == addresses
    _assert_same(model, _snapshot(load(name, seed=1)))


def test_a_pushed_scale_that_the_kernels_cannot_apply_is_refused(checkpoints, load):
    model, key = load("mxfp4"), "model.layers.0.mlp.experts.1.down_proj.weight_scale"
    before = _snapshot(model)
    with pytest.raises(ValueError, match="scales of mxfp4 must be from 0 to"):
        model.model.load_weights([(key, checkpoints("mxfp4").tensors()[key].clone().fill_(255))])
    _assert_same(model, before)


@pytest.mark.parametrize("name", NOT_PUSHED)
def test_a_push_that_cannot_be_shuffled_is_refused(checkpoints, load, name):
    model = load(name)
    before = _snapshot(model)
    tensors = checkpoints(name, seed=1).tensors()
    expert = {key: tensor for key, tensor in tensors.items() if ".experts.0.up_proj" in key}
    for key in filter(lambda key: not key.endswith(("shape", "g_idx", "bias")), expert):
        # vLLM's fallback for GPTQ and AWQ writes zero points itself.
        bypasses = name == "awq-wna16" and key.endswith("qzeros")
        with pytest.raises((IndexError, RuntimeError), match=None if bypasses else "update it with reload_weights"):
            model.model.load_weights([(key, expert[key])])
    _assert_same(model, before)


@pytest.mark.parametrize("name", ["fp8-tensor-static", "int4-zeros", "gptq-biases", "awq", "gpt-oss"])
def test_the_balancer_sees_all_that_an_expert_is(load, name):
    model = load(name)
    x, logits = (rows[:1] for rows in model.inputs())
    before = model(x, logits)
    for rows in model.runner.get_expert_weights():
        rows.copy_(rows.roll(1, dims=0))
    assert torch.equal(model(x, logits.roll(1, dims=1)), before)


@pytest.mark.parametrize("name", ["fp8-block", "int8", "int4-zeros", "gptq", "awq", "mxfp4"])
def test_the_weights_are_shuffled_where_they_lie_with_room_for_redundant_experts(name):
    settings = quant_config(CASES[name].quantizer.config)
    runner = build(hidden=128, intermediate=128, quant_config=settings, enable_eplb=True, num_redundant_experts=1)
    layer = runner.routed_experts
    loaded = {param.data_ptr() for param in layer.parameters()}
    process(runner)
    experts = layer.quant_method.weights.experts()
    assert {experts.w13.data_ptr(), experts.w2.data_ptr()} <= loaded
    assert len(experts.w13) == 9
