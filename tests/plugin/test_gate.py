"""Which of vLLM's gates run on our kernel, and that they then return what vLLM's would."""

import pytest
import torch
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from ck_moe import launch
from tests.kernels.layers import assert_same_bits
from tests.kernels.offline import H100
from tests.plugin.bare_layer import DEVICE, EXPERTS, HIDDEN, LoadedLayer, assert_as_promised, build, inputs, seeded

pytestmark = pytest.mark.usefixtures("config")


def make_gate(kind=GateLinear, changes=(), params_dtype=torch.bfloat16, **options):
    """Its values are whole numbers, so that every order of summing gives the same bits."""
    with DEVICE:
        gate = kind(HIDDEN, EXPERTS, params_dtype=params_dtype, **options)
    for seed, parameter in enumerate(gate.parameters()):
        parameter.data.copy_(seeded(seed, *parameter.shape, std=8).round())
    gate.cpu_linear = torch.nn.functional.linear  # which vLLM's loader sets on a CPU
    vars(gate).update(changes)
    return gate


def whole_numbers(tokens, dtype=torch.bfloat16):
    return inputs(tokens, dtype=dtype, std=8)[0].round()


def is_ours(gate, x):
    with launch.recording(H100) as launches:
        gate(x)
    return bool(launches)


class OwnGate(GateLinear):
    pass


class OwnMethod(UnquantizedLinearMethod):
    pass


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": True},
        {"params_dtype": torch.float16},
        {"out_dtype": torch.bfloat16},
        {"return_bias": False},
        {"kind": ReplicatedLinear},
    ],
    ids=str,
)
@pytest.mark.parametrize("tokens", [1, 16, 17])
def test_few_tokens_get_vllms_logits_from_our_kernel(options, tokens):
    gate, stock = make_gate(**options), make_gate(**options)
    build(gate=gate)
    x = whole_numbers(tokens, gate.weight.dtype)
    assert is_ours(gate, x) == (tokens <= 16)
    torch.testing.assert_close(gate(x), stock(x), rtol=0, atol=0)


def test_float32_logits_from_cublas_are_not_rounded():
    gate = make_gate(out_dtype=torch.float32, changes={"allow_cublas_router_gemm": True, "allow_ll_bf16_gemm": False})
    build(gate=gate)
    x = whole_numbers(3)
    assert_same_bits(gate(x)[0], (x.double() @ gate.weight.double().T).float())


@pytest.mark.parametrize(
    "options",
    [
        {"kind": OwnGate},
        {"bias": True, "skip_bias_add": True},
        {"bias": True, "out_dtype": torch.float32},
        {"params_dtype": torch.float32, "out_dtype": torch.float32},
        {"out_dtype": torch.float32, "changes": {"allow_cublas_router_gemm": True, "allow_ll_bf16_gemm": True}},
        {"changes": {"quant_method": OwnMethod()}},
    ],
    ids=["subclass", "bias-apart", "rounded-first", "float32", "cute-dsl", "other-method"],
)
def test_other_gates_stay_with_vllm(monkeypatch, options):
    monkeypatch.setattr(GateLinear, "forward", lambda *_: "vLLM's")
    gate = make_gate(**options)
    build(gate=gate)
    assert gate(whole_numbers(1)) == "vLLM's"


def test_a_layer_that_is_handed_back_keeps_its_gate():
    gate = make_gate()
    build("off", gate=gate)
    assert not is_ours(gate, whole_numbers(1))


def test_the_layer_runs_hooks_and_sees_weights_change_in_place():
    gate, seen = make_gate(), []
    gate.register_forward_hook(lambda _, __, output: seen.append(output[0]))
    layer, (x, _) = LoadedLayer.of(build(gate=gate)), inputs(2)
    for seed in (1, 2):
        gate.weight.data.copy_(seeded(seed, EXPERTS, HIDDEN, std=0.1))
        assert_as_promised(layer(x, x), layer.expected(x, seen[-1]))
        assert_as_promised(seen[-1], x.double() @ gate.weight.double().T)


def test_compiled_code_traces_vllms_gate():
    gate, x = make_gate(), whole_numbers(2)
    build(gate=gate)
    with torch.compiler.set_stance("default"):
        traced = torch.compile(lambda x: gate(x)[0], fullgraph=True, backend="eager")
        assert not is_ours(traced, x)
        assert_same_bits(traced(x), gate(x)[0])
