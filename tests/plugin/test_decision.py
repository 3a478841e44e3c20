"""Which layers are taken, how the others are handed back, and what the user is told."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.model_executor.custom_op import maybe_get_oot_by_class, op_registry_oot
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as stock
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ck_moe import Scheme
from tests.plugin.bare_layer import LoadedLayer, build
from vllm_ck_moe import hooks
from vllm_ck_moe.activations import ActivationSpec
from vllm_ck_moe.decision import LayerFacts, refusal
from vllm_ck_moe.report import describe_layer, describe_model, summary
from vllm_ck_moe.settings import override_mode

PLAIN = LayerFacts(experts=128, top_k=8)
FP8_BLOCKS = Scheme("fp8", (128, 128), (128, 128))


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"dtype": "float16"},
        {"experts": 1024, "top_k": 32},
        {"all2all_backend": "deepep_high_throughput"},
        *({"scheme": FP8_BLOCKS, "all2all_backend": name} for name in ("allgather_reducescatter", "nixl_ep")),
    ],
    ids=str,
)
def test_taken_unless_off(change):
    facts = replace(PLAIN, **change)
    assert [refusal(facts, mode) for mode in ("auto", "require", "off")] == [None, None, "VLLM_CK_MOE=off"]


@pytest.mark.parametrize("mode", ["auto", "require"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"quantization": "fp8"}, "quantized experts (fp8)"),
        ({"dtype": "float64"}, "float64"),
        ({"weight_dtype": "float16"}, "weights are float16"),
        ({"experts": 1025}, "limit of 1024"),
        ({"top_k": 33}, "limit of 32"),
        ({"architecture": "ErgoForCausalLM"}, "kernels of its own"),
        ({"fused_shared_experts": 1}, "shared experts"),
        ({"activation": ActivationSpec("mish")}, "unknown activation 'mish'"),
        ({"activation": ActivationSpec("situ")}, "needs gate_cap"),
        ({"activation": ActivationSpec("swigluoai_uninterleave")}, "needs a limit"),
        ({"activation": ActivationSpec("silu", limit=0.0)}, "limit=0.0"),
        ({"moe_backend": "triton"}, "--moe-backend triton"),
        ({"monokernel": True}, "--monokernel"),
        ({"lora": True}, "LoRA"),
        ({"batch_invariant": True}, "VLLM_BATCH_INVARIANT"),
        *(({"all2all_backend": name}, name) for name in ("mori", "moonep", "alltoall_batched", "passthrough")),
        ({"all2all_backend": "deepep_v2", "expanded_dispatch": True}, "deepep_v2_do_expand"),
        ({"elastic": True}, "elastic"),
        ({"offloaded": True}, "offloading"),
        ({"load_format": "tensorizer"}, "tensorizer"),
    ],
)
def test_refused_with_the_reason(change, reason, mode):
    assert reason in refusal(replace(PLAIN, **change), mode)


@pytest.mark.parametrize(
    "change",
    [
        *({"arch": arch} for arch in ("sm80", "sm100", "rocm")),
        {"dtype": "float32"},
        {"scheme": FP8_BLOCKS, "all2all_backend": "deepep_high_throughput"},
    ],
    ids=str,
)
def test_only_require_takes_what_was_never_measured(change):
    facts = replace(PLAIN, **change)
    assert "VLLM_CK_MOE=require" in refusal(facts, "auto")
    assert refusal(facts, "require") is None


@pytest.fixture
def _any_stock_backend(monkeypatch):
    """Stock layers are built here but never run, so the machine need not have their kernels."""
    choice = stock.UnquantizedMoeBackend.TRITON, None
    monkeypatch.setattr(stock, "select_unquantized_moe_backend", lambda moe_config: choice)


@pytest.mark.usefixtures("_any_stock_backend")
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda config, patch: patch.setattr(config.kernel_config, "moe_backend", "triton"), "--moe-backend triton"),
        (lambda config, patch: patch.setattr(config.kernel_config, "monokernel", True), "--monokernel"),
        (lambda config, patch: patch.setattr(config, "lora_config", LoRAConfig()), "LoRA"),
        (lambda config, patch: patch.setattr(config.offload_config.uva, "cpu_offload_gb", 1), "offloading"),
        (lambda config, patch: patch.setenv("VLLM_BATCH_INVARIANT", "1"), "VLLM_BATCH_INVARIANT"),
    ],
)
def test_vllm_settings_hand_a_real_layer_back(config, monkeypatch, change, reason):
    change(config, monkeypatch)
    runner = build("auto")
    assert type(runner.routed_experts.quant_method) is stock.UnquantizedFusedMoEMethod
    assert "_compute_routing" not in vars(runner.router)
    assert reason in describe_layer(runner).detail
    with pytest.raises(RuntimeError, match=f"VLLM_CK_MOE=require, but model.layers.*{reason}"):
        build("require")


class _QuantizedMethod(stock.UnquantizedFusedMoEMethod):
    pass


def _checkpoint_with(method):
    return SimpleNamespace(
        get_name=lambda: "int3",
        online_quantization_config=None,
        get_quant_method=lambda layer, prefix: method(layer.moe_config),
    )


@pytest.mark.usefixtures("_any_stock_backend")
def test_only_the_16_bit_layers_of_a_quantized_checkpoint_are_taken(config):
    quantized = build("auto", quant_config=_checkpoint_with(_QuantizedMethod))
    assert type(quantized.routed_experts.quant_method) is _QuantizedMethod
    assert "quantized experts (int3)" in describe_layer(quantized).detail
    ignored = LoadedLayer.of(build(quant_config=_checkpoint_with(stock.UnquantizedFusedMoEMethod)))
    assert describe_layer(ignored.runner).fused


class _ModelsOwnExperts(RoutedExperts):
    pass


class _ModelsOwnRunner(MoERunner):
    pass


class _ModelsOwnLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w13_weight = torch.nn.Parameter(torch.empty(2, 2, 2))


@pytest.mark.usefixtures("_any_stock_backend")
def test_the_summary_and_require_see_layers_that_never_met_the_plugin(config):
    ours = [LoadedLayer.of(build(**options)).runner for options in ({}, {}, {"runner_cls": _ModelsOwnRunner})]
    model = torch.nn.ModuleList([*ours, build(routed_experts_cls=_ModelsOwnExperts), _ModelsOwnLayer()])
    assert [line.split(";")[0] for line in summary(describe_model(model)).splitlines()] == [
        "ck-moe runs 3 of 5 MoE layers",
        "  0 and 1 more: ck-moe routing and experts, fused",
        "  2: ck-moe experts after vLLM's routing",
        "  3: left to vLLM: the model computes its experts in _ModelsOwnExperts",
        "  4: left to vLLM: the model computes its experts in _ModelsOwnLayer",
    ]
    with override_mode("auto"):
        hooks.review(model)
    with override_mode("require"), pytest.raises(RuntimeError, match=r"but 3 cannot run .* _ModelsOwnExperts"):
        hooks.review(model)


def test_require_accepts_a_dense_model_but_not_an_moe_model_with_no_layer_found():
    with override_mode("require"):
        hooks.review(torch.nn.Linear(1, 1))
        with pytest.raises(RuntimeError, match="does not use vLLM's MoE layer"):
            hooks.review(torch.nn.Linear(1, 1), expects_moe=True)


def test_lora_still_accepts_a_models_own_runner(config):
    assert isinstance(build(runner_cls=_ModelsOwnRunner), maybe_get_oot_by_class(MoERunner))


def test_require_stops_when_another_plugin_holds_the_layer(monkeypatch):
    monkeypatch.setitem(op_registry_oot, "MoERunner", _ModelsOwnRunner)
    with override_mode("require"), pytest.raises(RuntimeError, match="another plugin has replaced MoERunner"):
        hooks.install.__wrapped__()
