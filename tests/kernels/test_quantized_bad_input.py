"""Bad quantized input raises ValueError, and the message names the cause."""

from dataclasses import replace

import pytest
import torch

import ck_moe
from tests.kernels import plans
from tests.kernels.layers import Layer, assert_same_bits
from tests.kernels.quantized_layers import SCHEMES, QuantizedLayer


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("int4", {"format": "nvfp4"}, "unknown format 'nvfp4'"),
        ("fp8-block", {"dtype": torch.float32}, "dtype"),
        ("mxfp4", {"dtype": torch.float16}, "mxfp4 needs dtype"),
        ("int8", {"zero_points": True}, "zero_points"),
        ("int4", {"quantize_inputs": True}, "quantize_inputs"),
        ("fp8-block", {"w13_block": (128, 256)}, "w13_block"),
        ("fp8-block", {"w2_block": (12, 128)}, "w2_block"),
        ("fp8-block", {"w2_block": (0, 128)}, "w2_block"),
        ("fp8-block", {"w2_block": (-8, 128)}, "w2_block"),
        ("fp8-block", {"w2_block": (128,)}, "w2_block"),
        ("int4", {"w13_block": (1, None)}, "w13_block"),
        ("int4", {"w13_block": (8, 128)}, "w13_block"),
        ("mxfp4", {"w2_block": (1, 16)}, "w2_block"),
    ],
)
def test_scheme(name, change, message):
    with pytest.raises(ValueError, match=message):
        replace(SCHEMES[name], **change)


def test_a_block_from_json_is_a_list():
    assert {ck_moe.Scheme("fp8", [128, 128], [128, 128], quantize_inputs=True)} == {SCHEMES["fp8-block"]}


def test_sizes_can_be_checked_before_any_weights_exist():
    SCHEMES["int8"].check(75, 361)
    with pytest.raises(ValueError, match=r"even.*361"):
        SCHEMES["int4"].check(128, 361)


def ones(like, *shape):
    return torch.ones(shape, device=like.device)


@pytest.mark.parametrize(
    ("name", "matrix", "change", "message"),
    [
        ("fp8-block", "w13", lambda q: {"values": q.values.view(torch.int8)}, "w13.values must be float8_e4m3fn"),
        ("fp8-block", "w2", lambda q: {"values": q.values.view(torch.float8_e4m3fnuz)}, "w2.values"),
        ("fp8-block", "w13", lambda q: {"values": q.values[:, :128]}, "w13.values must have shape"),
        ("fp8-block", "w13", lambda q: {"scales": q.scales.mT}, "w13.scales must have shape"),
        ("fp8-block", "w2", lambda q: {"scales": q.scales.byte()}, "w2.scales"),
        ("fp8-block", "w2", lambda q: {"scales": q.scales.to("meta")}, "w2.scales is on meta"),
        ("fp8-block", "w2", lambda q: {"scales": None}, "w2.scales"),
        ("fp8-block", "w13", lambda q: {"smoothing": ones(q.values, 4, 256)}, "takes no smoothing"),
        ("fp8-tensor-fp16", "w13", lambda q: {"scales": q.scales[:, :1]}, "w13.scales must have shape"),
        ("int8", "w13", lambda q: {"smoothing": ones(q.values, 4, 256)}, "both matrices"),
        ("int8", "w2", lambda q: {"smoothing": ones(q.values, 256)}, "w2.smoothing must have shape"),
        ("int4", "w13", lambda q: {"values": q.values.view(torch.int32)}, "w13.values"),
        ("int4", "w13", lambda q: {"scales": q.scales.half()}, "w13.scales must be bfloat16"),
        ("int4", "w2", lambda q: {"zeros": q.scales.byte()}, "w2.zeros"),
        ("int4-32-zeros", "w2", lambda q: {"zeros": None}, "w2.zeros"),
        ("int4-32-zeros", "w2", lambda q: {"zeros": q.zeros + 100}, "w2.zeros.*from 0 to 16"),
        (
            "int4",
            "w2",
            lambda q: {"scales": torch.full_like(q.scales, -(2.0**27))},
            "w2.scales.*to 67108864, not -1342",
        ),
        ("mxfp4", "w2", lambda q: {"scales": q.scales.float()}, "w2.scales must be uint8"),
        ("mxfp4", "w2", lambda q: {"scales": torch.full_like(q.scales, 255)}, "w2.scales.*not 255"),
    ],
)
def test_a_refused_shuffle_in_place_changes_nothing(device, name, matrix, change, message):
    layer = QuantizedLayer.random(device, name)
    original, good = layer.w13.values.clone(), getattr(layer, matrix)
    with pytest.raises(ValueError, match=message):
        replace(layer, **{matrix: good._replace(**change(good))}).prepare(in_place=True)
    assert_same_bits(layer.w13.values, original)


def test_a_scheme_and_quantized_weights_go_together(device):
    layer, plain = QuantizedLayer.random(device, "int8"), Layer.random(device, 4, 256, 256)
    for w13, w2, scheme in (
        (layer.w13, layer.w2, None),
        (plain.w13, plain.w2, layer.scheme),
        (layer.w13, plain.w2, layer.scheme),
    ):
        with pytest.raises(ValueError, match="scheme"):
            ck_moe.prepare_experts(w13, w2, scheme=scheme)
    with pytest.raises(ValueError, match="w13"):
        ck_moe.prepare_experts(layer.w13.values, layer.w2.values)


def test_shuffling_twice_is_refused(device):
    experts = QuantizedLayer.random(device, "int4").prepare()
    w13, w2 = ck_moe.Quantized(experts.w13, experts.w13_scales), ck_moe.Quantized(experts.w2, experts.w2_scales)
    with pytest.raises(ValueError, match="plain weights"):
        ck_moe.prepare_experts(w13, w2, scheme=experts.scheme)


def test_experts_put_together_by_hand(device):
    layer = QuantizedLayer.random(device, "fp8-block")
    experts = layer.prepare()
    for change, message in (
        ({"w2_scales": None}, "w2_scales"),
        ({"w13_scales": layer.w13.scales}, "w13_scales"),
        ({"w13": layer.w13.values}, "w13"),
        ({"scheme": SCHEMES["fp8-channel"]}, "w13_scales"),
        ({"scheme": None}, "w13"),
    ):
        with pytest.raises(ValueError, match=message):
            replace(experts, **change)


def test_activations_of_another_dtype(device):
    layer = QuantizedLayer.random(device, "fp8-block")
    x, weights, ids = layer.batch(2)
    for dtype in (torch.float16, torch.float8_e4m3fn):
        with pytest.raises(ValueError, match="x is"):
            ck_moe.fused_experts(x.to(dtype), layer.prepare(), weights, ids)


@pytest.mark.parametrize("scheme", [None, SCHEMES["int4"], replace(SCHEMES["fp8-block"], quantize_inputs=False)])
def test_no_plan_quantizes_what_the_checkpoint_does_not_ask_for(device, scheme):
    layer = QuantizedLayer.random(device, scheme) if scheme else Layer.random(device)
    x, weights, ids = layer.batch(2)
    with pytest.raises(ValueError, match="quantize"):
        ck_moe.fused_experts(x, layer.prepare(), weights, ids, plan=replace(plans.GROUPED, quantize=True))
