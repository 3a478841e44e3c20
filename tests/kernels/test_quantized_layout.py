"""Shuffling quantized weights and their scales."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ck_moe
from tests.kernels.layers import assert_same_bits, bits, examples
from tests.kernels.quantized_layers import ANY_SCHEME, ONE_OF_EACH, SCHEMES, QuantizedLayer
from tests.kernels.test_layout import interleave

EVEN_SIZES = st.integers(1, 150).map(lambda half: 2 * half)


def assert_same_experts(actual, expected):
    for name, tensor in vars(expected).items():
        if isinstance(tensor, torch.Tensor):
            assert_same_bits(getattr(actual, name), tensor)


def random_bytes(*shape):
    return torch.randint(1, 256, shape, dtype=torch.uint8)


def census(octets, scheme):
    """How often each value comes, among the smallest pieces that the shuffle moves: nibbles, or bits for bf12."""
    width = 1 if scheme.bits == 12 else 4
    pieces = torch.stack([octets >> shift & 2**width - 1 for shift in range(0, 8, width)])
    return pieces.flatten().bincount(minlength=2**width)


@examples(80)
@given(ANY_SCHEME, EVEN_SIZES, EVEN_SIZES, st.booleans(), st.booleans(), st.sampled_from([(), (1,), (2, 3)]))
def test_values_are_only_moved_and_come_back(scheme, hidden, intermediate, gated, interleaved, leading):
    torch.manual_seed(0)
    for layout in scheme.layouts(hidden, intermediate, gated):
        plain = random_bytes(*leading, layout.halves * layout.rows, layout.depth * scheme.bits // 8)
        shuffled = layout.shuffle(plain.view(layout.values_dtype), interleaved)
        assert (shuffled.shape, shuffled.dtype) == ((*leading, *layout.shape), torch.int32)
        assert shuffled.is_contiguous()
        before, after = (census(each, scheme) for each in (plain, bits(shuffled)))
        assert torch.equal(before[1:], after[1:])  # Padding adds only zeros.
        assert_same_bits(layout.unshuffle(shuffled, interleaved), plain.view(layout.values_dtype))


@examples(80)
@given(ANY_SCHEME, EVEN_SIZES, EVEN_SIZES, st.sampled_from(["silu", "silu_no_mul"]), st.booleans())
def test_scales_and_zero_points_come_back(scheme, hidden, intermediate, activation, interleaved):
    torch.manual_seed(0)
    layer = QuantizedLayer.random(
        "cpu", scheme, experts=2, hidden=hidden, intermediate=intermediate, activation=activation
    )
    layouts = scheme.layouts(hidden, intermediate, layer.activation.gated)
    for layout, (_, scales, zeros, _) in zip(layouts, (layer.w13, layer.w2), strict=True):
        if scheme.format != "mxfp4":
            scales = scales * torch.randn(scales.shape).sign().to(scales.dtype)  # GPTQ's may be negative.
        stored = layout.shuffle_scales(scales, zeros, interleaved)
        assert (stored.shape, stored.dtype) == ((2, *layout.scales_shape), layout.scales_dtype)
        scales_back, zeros_back = layout.unshuffle_scales(stored, interleaved)
        assert_same_bits(scales_back, scales)
        assert zeros_back is None if zeros is None else torch.equal(zeros_back, zeros)


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize(("hidden", "intermediate"), [(2048, 768), (7168, 256), (2880, 2880)])
def test_weights_keep_the_checkpoints_width(name, hidden, intermediate):
    scheme, weights = SCHEMES[name], 3 * hidden * intermediate
    layouts = scheme.layouts(hidden, intermediate, gated=True)
    assert sum(4 * torch.Size(layout.shape).numel() for layout in layouts) == weights * scheme.bits // 8
    scale_bits = sum(8 * each.scales_dtype.itemsize * torch.Size(each.scales_shape).numel() for each in layouts)
    assert scale_bits / weights <= (0.07 if name.startswith("fp8") else 1)


@pytest.mark.parametrize("name", SCHEMES)
def test_interleaved_rows_give_the_same_experts(device, name):
    layer = QuantizedLayer.random(device, name, intermediate=80, activation="swigluoai", bias=True)
    values, scales, zeros, _ = layer.w13
    if layer.scheme.w13_block[0] == 1:
        scales, zeros = interleave(scales), None if zeros is None else interleave(zeros)
    w13 = ck_moe.Quantized(interleave(bits(values)).view(values.dtype), scales, zeros)
    woven = replace(layer, w13=w13, w13_bias=interleave(layer.w13_bias))
    assert_same_experts(woven.prepare(interleaved=True), layer.prepare())


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize(("intermediate", "fits"), [(96, True), (90, False)])
def test_in_place_reuses_the_storage_where_it_fits(device, name, intermediate, fits):
    layer = QuantizedLayer.random(device, name, intermediate=intermediate)
    expected, actual = layer.prepare(), layer.prepare(in_place=True)
    assert_same_experts(actual, expected)
    for shuffled, plain in ((actual.w13, layer.w13), (actual.w2, layer.w2)):
        assert (shuffled.data_ptr() == plain.values.data_ptr()) == fits


@pytest.mark.gpu
def test_shuffling_in_place_needs_little_memory(device):
    layer = QuantizedLayer.random(device, "fp8-block", experts=64, hidden=1024, intermediate=512)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layer.prepare(in_place=True)
    assert torch.cuda.max_memory_allocated() - before < layer.w13.values.nbytes / 8


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "int4-32-zeros"])
@pytest.mark.parametrize("in_place", [False, True])
def test_transposed_views(device, name, in_place):
    layer = QuantizedLayer.random(device, name, smoothed=name == "int8")
    views = layer.with_parts(lambda part: part.mT.contiguous().mT)
    assert_same_experts(views.prepare(in_place=in_place), layer.prepare())


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_prepare_leaves_the_plain_weights_alone(device, name):
    layer = QuantizedLayer.random(device, name)
    original = layer.with_parts(torch.clone)
    layer.prepare()
    for actual, expected in zip((*layer.w13[:2], *layer.w2[:2]), (*original.w13[:2], *original.w2[:2]), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_8_bit_scales_may_come_in_16_bits(device, dtype):
    layer = QuantizedLayer.random(device, "fp8-channel")
    narrow = layer.with_parts(lambda part: part.to(dtype) if part.dtype == torch.float32 else part)
    widened = narrow.with_parts(lambda part: part.float() if part.dtype == dtype else part)
    assert_same_experts(narrow.prepare(), widened.prepare())
