"""What the interpreter cannot show: huge offsets, CUDA graphs, streams and compilation."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import triton

import ck_moe
from ck_moe import Routing, reference
from tests.kernels import plans
from tests.kernels.layers import (
    POISON,
    Layer,
    around_switches,
    assert_accurate,
    assert_same_bits,
    normal,
    poisoned_call,
)
from tests.kernels.quantized_layers import ONE_OF_EACH, QuantizedLayer, on_each_path

pytestmark = pytest.mark.gpu


def test_slot_offsets_past_32_bits(device):
    """131,073 tokens x top-8 x 2,048 just passes 2^31. The paths run in turn, since each needs 6 GiB."""
    layer, routing, tokens = Layer.random(device, 16, 2048, 64), Routing(8), 131_073
    x, logits = layer.input(1), normal(1, 16, device=device)
    expected, experts = layer.expected(x, *reference.route(logits, routing)), layer.prepare()
    x, logits = x.repeat(tokens, 1), logits.repeat(tokens, 1)
    for plan in (None, plans.GROUPED_WIDE):
        out = ck_moe.fused_moe(x, experts, logits, routing, out=torch.full_like(x, torch.nan), plan=plan)
        assert_accurate(out[-1:], expected)
        assert (out == out[0]).all()
        del out
        torch.cuda.empty_cache()


def test_weight_offsets_past_32_bits(device):
    """Expert 512's gate and up rows start at element 2^31."""
    last = Layer.random(device, 1, 2048, 1024)
    w13, w2 = (tensor.new_zeros(513, *tensor.shape[1:]) for tensor in (last.w13, last.w2))
    w13[512], w2[512] = last.w13[0], last.w2[0]
    experts = ck_moe.prepare_experts(w13, w2, in_place=True)
    x, weights, ids = last.batch(1, top_k=1)
    hopper = [plans.HOPPER_ONE_KERNEL, plans.HOPPER_GROUPED, plans.fitted(plans.VECTOR, experts.problem(1))]
    hopper *= experts.problem(1).device.is_hopper
    for plan in (plans.ONE_KERNEL, plans.GROUPED, *hopper):
        assert_accurate(ck_moe.fused_experts(x, experts, weights, ids + 512, plan=plan), last.expected(x, weights, ids))


def test_quantized_offsets_past_32_bits(device):
    """The last expert's w13 starts past 4 GiB, and then the slots' outputs pass 2^31 elements."""
    last = QuantizedLayer.random(device, "fp8-block", experts=1, hidden=4096, intermediate=640)
    one, (x, weights, ids) = last.prepare(), last.batch(16, top_k=1)
    stacks = {
        name: F.pad(t.flatten(1), (0, 0, 1023, 0)).view(-1, *t.shape[1:])
        for name, t in vars(one).items()
        if torch.is_tensor(t)
    }
    experts = replace(one, **stacks)
    for path in plans.paths(last.scheme) + [plans.VECTOR] * one.problem(1).device.is_hopper:
        out = poisoned_call(ck_moe.fused_experts, x, experts, weights, ids + 1023, plan=path)
        last.assert_right(out, (x, weights, ids), quantized=path == "quantizing")
    del stacks, experts
    torch.cuda.empty_cache()

    layer = QuantizedLayer.random(device, "fp8-block", experts=16, hidden=2048, intermediate=128)
    experts, row = layer.prepare(), layer.batch(1, top_k=8)
    x, weights, ids = (tensor.repeat(131_073, 1) for tensor in row)
    for path in ("grouped", "quantizing"):
        out = ck_moe.fused_experts(x, experts, weights, ids, plan=plans.fitted(path, layer.problem(8)))
        layer.assert_right(out[-1:], row, quantized=path == "quantizing")
        assert (out == out[0]).all()


@pytest.mark.parametrize("tokens", [plans.ROUTED_INSIDE, plans.ONE_KERNEL_TOKENS])
def test_a_graph_of_layers_replays_on_new_inputs_and_a_scrambled_workspace(device, plan, tokens):
    assert_replays(Layer.random(device, bias=True, activation="swigluoai").prepare(), tokens, plan)


@on_each_path("fp8-block", "mxfp4", "bf12")
def test_a_graph_of_quantized_layers_replays_too(device, name, path):
    layer = QuantizedLayer.random(device, name, bias=True, activation="swigluoai")
    assert_replays(layer.prepare(), plans.ROUTED_INSIDE, plans.fitted(path, layer.problem()))


def assert_replays(experts, tokens, plan):
    """Capture fails on any host synchronisation. Each layer feeds the next, so one that starts early reads garbage."""
    device, routing = experts.w13.device, Routing(2)
    x, logits = normal(tokens, experts.hidden, device=device), normal(6, tokens, len(experts.w13), device=device)
    workspace = torch.empty(2**20, dtype=torch.int32, device=device)

    def model(between=lambda: None):
        hidden = x
        for layer_logits in logits:
            hidden = ck_moe.fused_moe(hidden, experts, layer_logits, routing, workspace=workspace, plan=plan)
            between()
        return hidden

    model()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = model()
    for _ in range(5):
        x.normal_()
        logits.normal_()
        expected = model(between=torch.cuda.synchronize)
        assert expected.isfinite().all()
        for _ in range(40):
            workspace.fill_(POISON)
            graph.replay()
            assert_same_bits(out, expected)


@pytest.mark.parametrize(
    ("name", "intermediate", "token_counts"),
    [("fp8-channel", 7168, (4096,)), *((name, 1024, (4, 64, 2048)) for name in ONE_OF_EACH)],
)
def test_hundreds_of_calls_at_a_real_size_give_the_same_bits(device, name, intermediate, token_counts):
    """Stores clog the path to shared memory, and a refill of a stage then overtakes loads that are not fenced."""
    layer = QuantizedLayer.random(device, name, experts=8, hidden=4096, intermediate=intermediate)
    experts = layer.prepare()
    for tokens in token_counts:
        x, weights, ids = layer.batch(tokens)
        first = ck_moe.fused_experts(x, experts, weights, ids)
        assert sum((ck_moe.fused_experts(x, experts, weights, ids) != first).any() for _ in range(300)) == 0


def test_two_streams_at_once(device, grouped_plan):
    """vLLM runs shared experts on a second stream, so no kernel may count on having the whole GPU."""
    layer = Layer.random(device)
    experts, batch = layer.prepare(), layer.batch(20_000)
    expected, outputs = layer.check(*batch, plan=grouped_plan), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 10:
        with torch.cuda.stream(stream):
            outputs.append(ck_moe.fused_experts(batch[0], experts, *batch[1:], plan=grouped_plan))
    torch.cuda.synchronize()
    for out in outputs:
        assert_same_bits(out, expected)


def test_after_warm_up_every_token_count_is_right_with_no_compilation(device, monkeypatch):
    layer, routing, most = Layer.random(device, 16, 256, 128), Routing(4), 4100
    problem = layer.prepare().problem(4)
    x, logits = layer.input(most + 1), normal(most + 1, 16, device=device)
    expected = layer.expected(x, *reference.route(logits, routing))
    for tokens in ck_moe.warmup_token_counts(problem, most):
        layer.run_routed(x[:tokens], logits[:tokens], routing)

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"]))
    for tokens in sorted({*range(1, 301), *around_switches(problem, most)}):
        rows = slice(tokens % 2, tokens % 2 + tokens)
        assert_accurate(layer.run_routed(x[rows], logits[rows], routing), expected[rows])
    assert compiled == []


@pytest.mark.parametrize("name", ["fp8-block", "int4"])
def test_after_warm_up_quantized_layers_compile_nothing_either(device, monkeypatch, name):
    layer, most = QuantizedLayer.random(device, name, experts=16), 4100
    problem = layer.problem(4)
    for tokens in ck_moe.warmup_token_counts(problem, most):
        layer.run(*layer.batch(tokens, top_k=4))

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"]))
    for tokens in around_switches(problem, most):
        layer.check(*layer.batch(tokens, top_k=4), plan=None)
    assert compiled == []
