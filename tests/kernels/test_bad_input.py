"""Bad input raises ValueError, and the message names the argument."""

import math
import os
import subprocess
import sys

import pytest
import torch

import ck_moe
from tests.kernels import plans
from tests.kernels.layers import Layer, assert_same_bits


def on(device, arguments):
    """Move the tensors to the device under test, except those put on `meta` to stand for a wrong device."""
    movable = {name for name, value in arguments.items() if isinstance(value, torch.Tensor) and not value.is_meta}
    return {name: value.to(device) if name in movable else value for name, value in arguments.items()}


def bf16(*shape, **options):
    return torch.zeros(shape, dtype=torch.bfloat16, **options)


def int32(*shape, **options):
    return torch.zeros(shape, dtype=torch.int32, **options)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("1024 experts", {"logits": bf16(2, 1025)}),
        ("top_k", {"logits": bf16(2, 64), "top_k": 33}),
        ("top_k", {"top_k": 9}),
        ("top_k", {"top_k": 0}),
        ("logits", {"logits": bf16(8)}),
        ("logits", {"logits": int32(2, 8)}),
        ("scoring", {"scoring": "tanh"}),
        ("num_groups", {"num_groups": 3}),
        ("num_groups", {"num_groups": 0}),
        ("top_groups", {"num_groups": 2, "top_groups": 3}),
        ("top_groups", {"num_groups": 8, "top_groups": 1}),
        ("scale", {"scale": math.nan}),
        ("bias", {"bias": bf16(7)}),
        ("bias", {"bias": int32(8)}),
        ("bias", {"bias": bf16(8, device="meta")}),
        ("padding", {"padding": torch.zeros(3, dtype=torch.bool)}),
        ("padding", {"padding": int32(2)}),
    ],
)
def test_route(device, message, change):
    with pytest.raises(ValueError, match=message):
        ck_moe.route(**on(device, {"logits": bf16(2, 8), "top_k": 2} | change))


def test_limits_can_be_checked_before_any_request():
    ck_moe.Routing(ck_moe.MAX_TOP_K).check(ck_moe.MAX_EXPERTS)
    with pytest.raises(ValueError, match="1025"):
        ck_moe.Routing(2).check(1025)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("ids", {"ids": bf16(2, 2)}),
        ("ids", {"ids": int32(4)}),
        ("num_experts", {"num_experts": 1025}),
        ("tile", {"tile": 0}),
        ("expert_map", {"expert_map": bf16(8)}),
        ("weights", {"weights": bf16(2, 3)}),
    ],
)
def test_sort_slots(device, message, change):
    with pytest.raises(ValueError, match=message):
        ck_moe.sort_slots(**on(device, {"ids": int32(2, 2), "num_experts": 8, "tile": 16} | change))


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("w13", {"w13": bf16(2, 32, 64)}),
        ("w13", {"w13": bf16(3, 64, 64)}),
        ("w13", {"activation": "relu2_no_mul"}),
        ("w13", {"w13": bf16(2, 64, 64).half()}),
        ("w13", {"w13": bf16(2, 64, 64, device="meta")}),
        ("w13", {"w13": int32(2, 64, 64), "w2": int32(2, 64, 32)}),
        ("w2", {"w2": bf16(64, 32)}),
        ("w2", {"w13": bf16(0, 64, 64), "w2": bf16(0, 64, 32)}),
        ("1025 experts", {"w13": bf16(1025, 2, 1), "w2": bf16(1025, 1, 1)}),
        ("w13_bias", {"w13_bias": bf16(2, 32)}),
        ("w2_bias", {"w2_bias": bf16(64)}),
        ("activation", {"activation": "mish"}),
    ],
)
def test_prepare_experts(device, message, change):
    with pytest.raises(ValueError, match=message):
        ck_moe.prepare_experts(**on(device, {"w13": bf16(2, 64, 64), "w2": bf16(2, 64, 32)} | change))


def test_a_refused_shuffle_in_place_changes_nothing(device):
    layer = Layer.random(device, bias=True)
    layer.w2_bias, original = layer.w2_bias[:, 1:], layer.w13.clone()
    with pytest.raises(ValueError, match="w2_bias"):
        layer.prepare(in_place=True)
    assert_same_bits(layer.w13, original)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("x must", {"x": bf16(4, 64)}),
        ("x must", {"x": bf16(1, 4, 128)}),
        ("x is", {"x": bf16(4, 128).half()}),
        ("x is", {"x": bf16(4, 128, device="meta")}),
        ("ids", {"ids": int32(3, 2), "weights": bf16(3, 2)}),
        ("ids", {"ids": bf16(4, 2)}),
        ("ids", {"ids": int32(4, 2, device="meta")}),
        ("top_k", {"ids": int32(4, 33), "weights": bf16(4, 33)}),
        ("weights", {"weights": bf16(4, 3)}),
        ("weights", {"weights": int32(4, 2)}),
        ("expert_map", {"expert_map": int32(2, 4)}),
        ("expert_map", {"expert_map": int32(8, device="meta")}),
        ("out", {"out": bf16(3, 128)}),
        ("out", {"out": bf16(4, 128).float()}),
        ("out", {"out": bf16(128, 4).T}),
        ("workspace", {"workspace": int32(16)}),
        ("workspace", {"workspace": int32(2**10, 2**10)}),
        ("power of two", {"plan": plans.one_kernel(48)}),
        ("plan", {"x": bf16(99, 128), "ids": int32(99, 2), "weights": bf16(99, 2), "plan": plans.ONE_KERNEL}),
    ],
)
def test_fused_experts(device, message, change):
    good = {"x": bf16(4, 128), "experts": Layer.random(device).prepare(), "weights": bf16(4, 2), "ids": int32(4, 2)}
    with pytest.raises(ValueError, match=message):
        ck_moe.fused_experts(**on(device, good | change))


@pytest.mark.parametrize(
    "change", [{"logits": bf16(3, 8)}, {"logits": bf16(4, 9)}, {"expert_map": int32(16)}], ids=["rows", "width", "map"]
)
def test_fused_moe(device, change):
    good = {"x": bf16(4, 128), "experts": Layer.random(device).prepare(), "logits": bf16(4, 8)}
    with pytest.raises(ValueError, match="logits"):
        ck_moe.fused_moe(routing=ck_moe.Routing(2), **on(device, good | change))


def test_cpu_tensors_without_the_interpreter_say_what_to_set():
    script = "import ck_moe, torch; ck_moe.route(torch.zeros(1, 8), 2)"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].startswith("ValueError")
    assert "TRITON_INTERPRET=1" in result.stderr.splitlines()[-1]
