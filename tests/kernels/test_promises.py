"""What holds on awkward input: padding rows, missing experts, strides, empty batches and repeated runs."""

import math

import pytest
import torch

import ck_moe
from ck_moe import Routing
from tests.kernels.layers import Layer, assert_accurate, assert_same_bits, normal


def as_ids(rows, device):
    return torch.tensor(rows, dtype=torch.int32, device=device)


@pytest.mark.parametrize("filling", [math.nan, math.inf])
def test_rows_of_nan_and_infinity_harm_no_other_row(device, plan, filling):
    layer, routing = Layer.random(device, 128, 32, 32), Routing(8)
    x, logits = layer.input(4), normal(4, 128, device=device)
    logits[0, :8] += 10  # Broken rows fall to the lowest ids, and so share these experts' tiles.
    clean = layer.run_routed(x, logits, routing, plan=plan)
    x[1:] = filling
    logits[1], logits[2], logits[3] = math.nan, math.inf, -math.inf
    assert_same_bits(layer.run_routed(x, logits, routing, plan=plan)[0], clean[0])


def test_rows_marked_as_padding_are_zero_whatever_they_hold(device, plan):
    layer = Layer.random(device)
    x, logits = layer.input(4), normal(4, 8, device=device)
    padding = torch.tensor([False, True, True, False], device=device)
    x[padding], logits[padding] = math.nan, math.nan
    out = layer.run_routed(x, logits, Routing(2), padding=padding, plan=plan)
    assert (out[padding] == 0).all()
    assert_accurate(out[~padding], layer.expected(x[~padding], *Routing(2)(logits[~padding])))


def test_an_expert_named_twice_counts_twice(device, plan):
    layer = Layer.random(device)
    x = layer.input(1)
    out = layer.run(x, torch.tensor([[0.25, 0.75]], device=device), as_ids([[0, 0]], device), plan=plan)
    assert_accurate(out, layer.expected(x, torch.ones(1, 1, device=device), as_ids([[0]], device)))


def test_slots_with_no_expert_add_nothing(device, plan):
    layer = Layer.random(device)
    ids = as_ids([[0, 1], [-1, -1], [2, -1], [8, 3]], device)
    weights = torch.where((ids >= 0) & (ids < 8), 0.5, math.nan)
    assert (layer.check(layer.input(4), weights, ids, plan=plan)[1] == 0).all()
    assert (layer.run(layer.input(4), weights, torch.full_like(ids, -1), plan=plan) == 0).all()


def test_unchosen_experts_may_hold_nan(device, plan):
    layer = Layer.random(device, 3, 160, 176, activation="gelu_no_mul", bias=True)
    for tensor in (layer.w13, layer.w2, layer.w13_bias, layer.w2_bias):
        tensor[[0, 2]] = math.nan  # Whatever is read past expert 1's edges comes from these.
    layer.check(layer.input(2), torch.ones(2, 2, device=device), as_ids([[1, -1], [-1, 1]], device), plan=plan)


def test_a_zero_row_stays_zero(device, plan):
    layer = Layer.random(device)
    x, weights, ids = layer.batch(3)
    x[1] = 0
    assert (layer.check(x, weights, ids, plan=plan)[1] == 0).all()


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_bf16_keeps_its_range(device, plan, scale):
    layer = Layer.random(device)
    x, weights, ids = layer.batch(3)
    layer.check(x * scale, weights, ids, plan=plan)


def test_strided_and_unaligned_inputs(device, plan):
    def sliced(tensor):
        wider = tensor.new_full((len(tensor), tensor.shape[1] + 5), 3)
        return wider[:, 1:-4].copy_(tensor)

    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    layer = Layer.random(device)
    batch, logits = layer.batch(4), normal(4, 8, device=device)
    expected, expected_routed = layer.run(*batch, plan=plan), layer.run_routed(batch[0], logits, Routing(2), plan=plan)
    for move in (sliced, shifted):
        assert_same_bits(layer.run(*map(move, batch), plan=plan), expected)
        assert_same_bits(layer.run_routed(move(batch[0]), move(logits), Routing(2), plan=plan), expected_routed)


def test_no_tokens_and_then_some(device, plan):
    layer = Layer.random(device)
    experts, (x, weights, ids) = layer.prepare(), layer.batch(0)
    for out in (
        ck_moe.fused_experts(x, experts, weights, ids, plan=plan),
        ck_moe.fused_moe(x, experts, normal(0, 8, device=device), Routing(2), plan=plan),
    ):
        assert (out.shape, out.dtype, out.device) == ((0, 128), torch.bfloat16, device)
    layer.check(*layer.batch(4), plan=plan)


def cancelling_experts(device):
    """Four experts whose weighted outputs, 2^25, 1, -2^25 and 1, give another sum in another order."""
    layer = Layer.zeros(device, activation="relu2_no_mul")
    layer.w13[:, 0, 0] = 1
    layer.w2[:4, :, 0] = torch.tensor([2.0**25, 1, -(2.0**25), 1])[:, None]
    x = torch.eye(1, 128, device=device, dtype=torch.bfloat16)
    return layer, x, torch.ones(1, 4, device=device), as_ids([[0, 1, 2, 3]], device)


def random_experts(device, tokens):
    layer = Layer.random(device)
    return layer, *layer.batch(tokens, top_k=8)


@pytest.mark.parametrize("case", ["cancelling", "random"])
def test_every_run_gives_the_same_bits(device, plan, case):
    most = getattr(plan, "tokens", 64 if device.type == "cuda" else 16)
    layer, x, weights, ids = cancelling_experts(device) if case == "cancelling" else random_experts(device, most)
    experts, first = layer.prepare(), layer.run(x, weights, ids, plan=plan)
    assert first.isfinite().all()
    for _ in range(200 if device.type == "cuda" else 1):
        assert_same_bits(ck_moe.fused_experts(x, experts, weights, ids, plan=plan), first)
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = ck_moe.fused_experts(x, experts, weights, ids, plan=plan)
        for _ in range(200):
            out.fill_(math.nan)
            graph.replay()
            assert_same_bits(out, first)
