"""The plugin overrides private parts of vLLM. These tests name what has moved when vLLM changes."""

import inspect

import pytest
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

from vllm_ck_moe import hooks
from vllm_ck_moe.layers import CKRoutedExperts, CKRunner
from vllm_ck_moe.modular import CKExperts


def _parameters(function):
    return list(inspect.signature(function).parameters)[1:]


@pytest.mark.parametrize(
    ("ours", "stock", "name"),
    [
        (CKRoutedExperts, RoutedExperts, "_get_quant_method"),
        (CKRoutedExperts, RoutedExperts, "weight_loader"),
        (CKRoutedExperts, GptOssRoutedExperts, "weight_loader"),
        (CKRunner, MoERunner, "_apply_quant_method"),
        (CKExperts, FusedMoEExpertsModular, "moe_problem_size"),
    ],
)
def test_an_override_takes_what_vllm_passes(ours, stock, name):
    assert _parameters(vars(ours)[name]) == _parameters(vars(stock)[name])


@pytest.mark.parametrize(
    ("function", "leading"),
    [
        (BaseRouter._compute_routing, "hidden_states router_logits"),
        (MoERunner._maybe_apply_shared_experts, "shared_experts_input order"),
        (FusedMoEExpertsModular.workspace_shapes, "M N K topk global_num_experts"),
        (UnquantizedFusedMoEMethod.forward_native, "layer x topk_weights topk_ids"),
    ],
)
def test_arguments_read_by_position_are_where_they_were(function, leading):
    assert _parameters(function)[: len(leading.split())] == leading.split()


def test_the_experts_keywords_exist():
    assert set(_parameters(CKExperts.apply)) - {"_"} <= set(_parameters(FusedMoEExpertsModular.apply))


@pytest.mark.parametrize("load_format", _LOAD_FORMAT_TO_MODEL_LOADER)
def test_every_loader_ends_in_the_review(load_format):
    hooks.install()
    load_model = _LOAD_FORMAT_TO_MODEL_LOADER[load_format].load_model
    assert load_model.__code__.co_name == "load_and_review"
    assert _parameters(load_model)[:2] == ["vllm_config", "model_config"]
