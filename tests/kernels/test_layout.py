import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ck_moe
from ck_moe.layout import MatrixLayout
from tests.kernels.layers import Layer, assert_same_bits, examples


def interleave(gate_first):
    return torch.stack(gate_first.chunk(2, dim=1), dim=2).flatten(1, 2)


@examples(60)
@given(st.integers(1, 200), st.integers(1, 200), st.booleans(), st.booleans(), st.sampled_from([(), (1,), (2, 3)]))
def test_shuffle_is_a_permutation_with_zero_padding_and_an_exact_inverse(rows, depth, gated, interleaved, leading):
    layout = MatrixLayout(rows, depth, gated)
    shape = torch.Size((*leading, rows * (2 if gated else 1), depth))
    plain = torch.arange(1.0, shape.numel() + 1).view(shape)
    shuffled = layout.shuffle(plain, interleaved)
    assert shuffled.shape == (*leading, *layout.shape)
    assert shuffled.is_contiguous()
    assert torch.equal(shuffled[shuffled != 0].sort().values, plain.flatten())
    assert_same_bits(layout.unshuffle(shuffled, interleaved), plain)


def test_shuffle_keeps_every_bit_pattern(device):
    plain = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16).view(256, 256)
    layout = MatrixLayout(128, 256, gated=True)
    assert_same_bits(layout.unshuffle(layout.shuffle(plain)), plain)


@pytest.mark.parametrize(("hidden", "intermediate"), [(128, 64), (2880, 2880), (2048, 768), (2816, 704)])
def test_aligned_sizes_take_no_extra_memory(hidden, intermediate):
    assert torch.Size(MatrixLayout(intermediate, hidden, gated=True).shape).numel() == 2 * hidden * intermediate
    assert torch.Size(MatrixLayout(hidden, intermediate).shape).numel() == hidden * intermediate


def test_interleaved_rows_give_the_same_experts(device):
    layer = Layer.random(device, intermediate=80, activation="swigluoai", bias=True)
    woven = Layer(interleave(layer.w13), layer.w2, layer.activation, interleave(layer.w13_bias), layer.w2_bias)
    actual, expected = woven.prepare(interleaved=True), layer.prepare()
    for name in ("w13", "w2", "w13_bias", "w2_bias"):
        assert_same_bits(getattr(actual, name), getattr(expected, name))


def test_prepare_leaves_the_plain_weights_alone(device):
    layer = Layer.random(device)
    w13, w2 = layer.w13.clone(), layer.w2.clone()
    layer.prepare()
    assert_same_bits(layer.w13, w13)
    assert_same_bits(layer.w2, w2)


@pytest.mark.parametrize(("intermediate", "fits"), [(128, True), (88, False)])
def test_in_place_reuses_the_storage_where_it_fits(device, intermediate, fits):
    layer = Layer.random(device, intermediate=intermediate)
    expected, actual = layer.prepare(), layer.prepare(in_place=True)
    for name in ("w13", "w2"):
        assert_same_bits(getattr(actual, name), getattr(expected, name))
        assert (getattr(actual, name).data_ptr() == getattr(layer, name).data_ptr()) == fits


@pytest.mark.parametrize("in_place", [False, True])
def test_transposed_weights(device, in_place):
    layer = Layer.random(device, hidden=256)
    expected = layer.prepare()
    actual = ck_moe.prepare_experts(layer.w13.mT.contiguous().mT, layer.w2.mT.contiguous().mT, in_place=in_place)
    assert_same_bits(actual.w13, expected.w13)
    assert_same_bits(actual.w2, expected.w2)


def test_shuffling_twice_is_refused(device):
    experts = Layer.random(device).prepare()
    with pytest.raises(ValueError, match="plain weights"):
        ck_moe.prepare_experts(experts.w13, experts.w2)


def test_plain_weights_are_not_taken_for_shuffled(device):
    layer = Layer.random(device)
    with pytest.raises(ValueError, match="w13"):
        ck_moe.Experts(layer.w13, layer.w2, 128, 128, layer.activation)
