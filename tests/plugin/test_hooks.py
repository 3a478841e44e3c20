"""The plugin overrides private parts of vLLM. These tests name what has moved when vLLM changes."""

import inspect

import pytest
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEExperts,
    FusedMoEExpertsModular,
    FusedMoEKernel,
    FusedMoEKernelModularImpl,
)
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization.online.fp8 import _Fp8OnlineMoEBase
from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

from tests.plugin.checkpoints import CASES
from vllm_ck_moe import hooks
from vllm_ck_moe.batched import CKBatchedExperts
from vllm_ck_moe.formats import ADAPTERS
from vllm_ck_moe.layers import CKRoutedExperts, CKRunner
from vllm_ck_moe.method import CKMethod
from vllm_ck_moe.modular import CKExperts, ModularExperts


def _parameters(function):
    return list(inspect.signature(function).parameters)[1:]


@pytest.mark.parametrize(
    ("ours", "stock", "name"),
    [
        (CKRoutedExperts, RoutedExperts, "_get_quant_method"),
        (CKRoutedExperts, RoutedExperts, "weight_loader"),
        (CKRoutedExperts, GptOssRoutedExperts, "weight_loader"),
        (CKRunner, MoERunner, "_apply_quant_method"),
        (CKMethod, FusedMoEMethodBase, "maybe_roundup_sizes"),
        (CKMethod, FusedMoEMethodBase, "get_fused_moe_quant_config"),
        (ModularExperts, FusedMoEExpertsModular, "moe_problem_size"),
        (CKBatchedExperts, FusedMoEExperts, "supports_packed_ue8m0_act_scales"),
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
        (FusedMoEMethodBase.apply, "layer x topk_weights topk_ids"),
        (FusedMoEKernel.apply, "hidden_states w1 w2 topk_weights topk_ids"),
        (FusedMoEKernelModularImpl._fused_experts, "in_dtype a1q a1q_scale w1 w2 topk_weights topk_ids"),
        (_Fp8OnlineMoEBase._zero_padding, "layer"),
        (_Fp8OnlineMoEBase._setup_kernel, "layer w13 w2 w13_scale w2_scale"),
    ],
)
def test_arguments_read_by_position_are_where_they_were(function, leading):
    assert _parameters(function)[: len(leading.split())] == leading.split()


def test_every_adapter_is_for_a_method_that_the_tests_have_seen_vllm_pick():
    # These have tests of single layers.
    others = {"UnquantizedFusedMoEMethod", "INCMxfp4MoEMethod", "MarlinMxfp4MoEMethod"}
    assert set(ADAPTERS) == {case.method for case in CASES.values()} | others


@pytest.mark.parametrize("experts", [CKExperts, CKBatchedExperts])
def test_the_experts_keywords_exist(experts):
    assert set(_parameters(experts.apply)) - {"_"} <= set(_parameters(FusedMoEExpertsModular.apply))


@pytest.mark.parametrize("load_format", _LOAD_FORMAT_TO_MODEL_LOADER)
def test_every_loader_ends_in_the_review(load_format):
    hooks.install()
    load_model = _LOAD_FORMAT_TO_MODEL_LOADER[load_format].load_model
    assert load_model.__code__.co_name == "load_and_review"
    assert _parameters(load_model)[:2] == ["vllm_config", "model_config"]


@pytest.mark.parametrize("load_format", _LOAD_FORMAT_TO_MODEL_LOADER)
def test_every_loader_restores_converted_weights(load_format):
    hooks.install()
    loader = _LOAD_FORMAT_TO_MODEL_LOADER[load_format]
    assert loader.get_all_weights.__code__.co_name == "get_plain_weights"
    assert _parameters(loader.get_all_weights) == ["model_config", "model"]
    assert _parameters(loader.create_model)[:2] == ["vllm_config", "model_config"]
