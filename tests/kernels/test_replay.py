"""A cached script must make the very launches that the chain would have made on the real tensors."""

import pytest
import torch
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

import ck_moe
from ck_moe import moe, replay
from ck_moe.launch import recording
from tests.kernels.layers import Layer, assert_accurate, assert_same_bits, normal
from tests.kernels.offline import H100


def as_launched(argument):
    if isinstance(argument, TensorDescriptor):
        return argument.base.data_ptr(), tuple(argument.shape), tuple(argument.strides), argument.block_shape
    if isinstance(argument, tuple):
        return tuple(map(as_launched, argument))
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument


@pytest.mark.parametrize("tokens", [1, 9, 20, 3000])
@pytest.mark.parametrize("routed", [False, True])
def test_a_script_fills_in_the_addresses_of_the_real_tensors(device, monkeypatch, tokens, routed):
    layer, calls = Layer.random(device, bias=True), []
    experts, (x, weights, ids) = layer.prepare(), layer.batch(tokens)
    # Writing over x gives two operands one address, which must not confuse them.
    options = {"expert_map": torch.arange(8, device=device), "out": x}
    monkeypatch.setattr(moe, "run_chain", lambda *call: calls.append(call))
    with recording(H100) as expected, torch.inference_mode():
        if routed:
            routing = ck_moe.Routing(2, "sigmoid", bias=torch.zeros(8, device=device))
            padding = torch.zeros(tokens, dtype=torch.bool, device=device)
            ck_moe.fused_moe(x, experts, normal(tokens, 8, device=device), routing, padding=padding, **options)
        else:
            ck_moe.fused_experts(x, experts, weights, ids, **options)
        ((chain, facts, operands, _),) = calls
        chain(facts, *operands)
        script = replay.write_script(chain, facts, replay.signature_of(operands), H100)

    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in operands]
    assert len(script) == len(expected) >= 2
    for step, launch in zip(script, expected, strict=True):
        assert step.launch._replace(args=()) == launch._replace(args=())
        assert [*map(as_launched, step.arguments(addresses))] == [*map(as_launched, launch.args)]


@pytest.mark.parametrize("tokens", [1, 40])
def test_layers_of_one_shape_share_a_script_but_not_their_weights(device, tokens):
    for layer in (Layer.random(device), Layer.random(device)):
        batch = layer.batch(tokens)
        assert_accurate(layer.run(*batch), layer.expected(*batch))


def test_an_unaligned_output_gets_the_same_bits(device):
    layer = Layer.random(device)
    experts, (x, weights, ids) = layer.prepare(), layer.batch(5)
    out = x.new_empty(x.numel() + 1)[1:].view(x.shape)
    expected = ck_moe.fused_experts(x, experts, weights, ids)
    assert_same_bits(ck_moe.fused_experts(x, experts, weights, ids, out=out), expected)
