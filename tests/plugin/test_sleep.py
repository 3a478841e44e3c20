"""What sleeping and saving ask of a model: its parameters are all that it has, and a reload rewrites each whole."""

import functools
import gc
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.v1.worker.workspace import current_workspace_manager

from tests.plugin.checkpoints import CASES
from tests.plugin.folders import assert_same_experts, discard_experts, tensors
from tests.plugin.loaded_model import LoadedModel, engine_config
from vllm_ck_moe.settings import override_packing

pytestmark = [pytest.mark.usefixtures("config"), pytest.mark.xdist_group("checkpoints")]

# Most have sizes that need padding, which no checkpoint fills.
MODELS = ["unaligned", "unaligned+packed", "gpt-oss-bf16+packed", "fp8-partial-blocks", "online-fp8", "awq", "gpt-oss"]
_CONTAINERS = (dict, list, tuple, set, frozenset, functools.partial, type(functools.cache(int)))


@pytest.fixture
def load(sources):
    def load_model(name, seed=0):
        name, _, packed = name.partition("+")
        options = CASES[name].options if name in CASES else {}
        with override_packing(bool(packed)):
            return LoadedModel.of(engine_config(sources(name, seed), **options))

    return load_model


def _reload(model, weights, is_checkpoint_format=True):
    with set_current_vllm_config(model.config):
        reload_weights_from_iterator(model.config, model.model, weights.items(), is_checkpoint_format)


def _is_ours(module_name):
    return module_name.partition(".")[0] in ("ck_moe", "vllm_ck_moe")


def _tensors_held_by_the_plugin(model):
    """All that its modules, their caches and its objects refer to, less the model's parameters and buffers."""
    method = model.layer.quant_method
    waiting = [method, method.moe_kernel.fused_experts, vars(model.runner), vars(model.runner.router)]
    waiting += [vars(module) for name, module in sys.modules.items() if _is_ours(name)]
    seen, found = {id(each): each for each in (*model.model.parameters(), *model.model.buffers())}, []
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, torch.Tensor):
            found += [] if each.is_meta else [each]
        elif isinstance(each, _CONTAINERS) or _is_ours(type(each).__module__):
            waiting += gc.get_referents(each)
    return found


@pytest.mark.parametrize("name", MODELS)
def test_the_plugin_holds_no_tensor_that_sleep_could_lose(load, name):
    model = load(name)
    before = model(*model.inputs())
    planted = torch.ones(1)
    model.layer.quant_method.weights.format.cache = {"indices": [planted]}
    assert [id(tensor) for tensor in _tensors_held_by_the_plugin(model)] == [id(planted)]
    for workspace in current_workspace_manager()._current_workspaces:
        workspace.fill_(0xFF)
    assert torch.equal(model(*model.inputs()), before)


@pytest.mark.parametrize("mode", ["auto", "layerwise"])
@pytest.mark.parametrize("name", MODELS)
def test_a_reload_restores_parameters_whose_memory_was_discarded(load, sources, monkeypatch, name, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    model, fresh = load(name), load(name)
    for _ in range(3):
        discard_experts(model.model)
        _reload(model, tensors(sources(name.partition("+")[0])))
        assert_same_experts(model.model, fresh.model)


@pytest.mark.parametrize("name", ["unaligned", "unaligned+packed", "awq"])
def test_saved_parameters_come_back_as_they_were_and_are_not_shuffled_again(load, tmp_path, name):
    saved, other = load(name), load(name, seed=1)
    save_file({key: param.clone() for key, param in saved.model.named_parameters()}, tmp_path / "saved")
    _reload(other, load_file(tmp_path / "saved"), is_checkpoint_format=False)
    assert_same_experts(other.model, saved.model)
    assert torch.equal(other(*saved.inputs()), saved(*saved.inputs()))
