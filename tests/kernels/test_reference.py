"""The references against vLLM's own definitions, so that a misreading cannot hide in kernel and reference alike."""

import pytest
import torch

from ck_moe import Activation, Routing, reference
from tests.kernels.test_activation import ACTIVATIONS


@pytest.fixture(scope="module")
def vllm_ops():
    pytest.importorskip("vllm")
    from vllm.model_executor.layers import activation

    return activation


def native(op_class, projected, **attributes):
    """An op's torch form, without the constructor that looks for its CUDA kernel."""
    op = object.__new__(op_class)
    vars(op).update(attributes)
    return op.forward_native(projected)


@pytest.mark.parametrize(
    ("name", "op_name", "attributes"),
    [
        ("silu", "SiluAndMul", {}),
        ("silu-clamped", "SiluAndMulWithClamp", {"swiglu_limit": 10, "alpha": 1.0, "beta": 0.0}),
        ("swigluoai_uninterleave", "SiluAndMulWithClamp", {"swiglu_limit": 3, "alpha": 1.5, "beta": 0.5}),
        ("swigluoai", "SwigluOAIAndMul", {"alpha": 1.702, "limit": 7.0}),
        ("swiglustep", "SwigluStepAndMul", {"limit": 7.0}),
        ("gelu", "GeluAndMul", {"approximate": "none"}),
        ("gelu_tanh", "GeluAndMul", {"approximate": "tanh"}),
        ("situ", "SituAndMul", {"beta": 4, "linear_beta": None}),
        ("situ-capped-up", "SituAndMul", {"beta": 4, "linear_beta": 25}),
        ("relu2_no_mul", "ReLUSquaredActivation", {}),
    ],
)
def test_activations(vllm_ops, name, op_name, attributes):
    projected = 8 * torch.randn(64, 32)
    theirs = torch.stack(projected.chunk(2, dim=1), dim=2).flatten(1) if name == "swigluoai" else projected
    expected = native(getattr(vllm_ops, op_name), theirs, **attributes)
    torch.testing.assert_close(reference.activate(projected, ACTIVATIONS[name]).float(), expected, rtol=1e-5, atol=2e-5)


@pytest.mark.usefixtures("vllm_ops")
def test_every_activation_of_vllm_is_known_and_tested():
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    for member in MoEActivation:
        assert member.value in ACTIVATIONS
        assert Activation.named(member.value, gate_cap=1 if member.value == "situ" else None).gated == member.is_gated


@pytest.mark.usefixtures("vllm_ops")
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("biased", [False, True])
def test_grouped_routing(monkeypatch, scoring, biased):
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk

    monkeypatch.setenv("VLLM_USE_FUSED_MOE_GROUPED_TOPK", "0")
    logits, bias = torch.randn(50, 40), 0.05 * torch.randn(40) if biased else None
    with torch.compiler.set_stance("force_eager"):
        weights, ids = grouped_topk(logits, logits, 6, True, 5, 2, scoring, 2.5, bias)
    our_weights, our_ids = reference.route(logits, Routing(6, scoring, True, bias, 5, 2, 2.5))
    ours, theirs = (
        torch.zeros_like(logits).scatter(1, index.long(), value.float())
        for index, value in ((our_ids, our_weights), (ids, weights))
    )
    torch.testing.assert_close(ours, theirs)
