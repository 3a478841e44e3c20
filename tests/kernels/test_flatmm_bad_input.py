"""A wrong shape, dtype or device gets an error that names the argument."""

import pytest
import torch

import ck_moe
from ck_moe.launch import recording
from tests.kernels.flat_cases import FP8, Flat
from tests.kernels.offline import TARGETS

META = {"device": "meta"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w": torch.ones(4)}, "w must have shape"),
        ({"w": torch.ones(2, 0, 8).half()}, "w must have shape"),
        ({"w": torch.ones(2, 8, 8)}, "w must be bfloat16"),
        ({"w": torch.empty(1025, 8, 8, dtype=FP8, **META)}, "at most 1024"),
        ({"w": torch.empty(2**16, 2**15, dtype=FP8, **META)}, r"under 2\*\*31"),
        ({"scales": torch.ones(2, 1, 1)}, r"scales must have shape \[2\] or \[2, 8\], not"),
        ({"scales": torch.ones(2, dtype=torch.int32)}, "scales must be bfloat16"),
        ({"bias": torch.ones(8)}, "bias must have shape"),
        ({"bias": torch.ones(2, 8, **META)}, "bias is on meta"),
    ],
)
def test_weights(change, message):
    with pytest.raises(ValueError, match=message):
        ck_moe.shuffle_weights(**{"w": torch.ones(2, 8, 8).half()} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"a": a[0]}, "a must have shape"),
        (lambda a: {"a": a[:1]}, "a must have the weights' 2 groups"),
        (lambda a: {"a": a[..., :100]}, "a must have the weights' 256 columns"),
        (lambda a: {"a": a.half()}, "a is torch.float16"),
        (lambda a: {"a": a.to("meta")}, "a is on meta"),
        (lambda a: {"weights": a}, "weights must come from shuffle_weights"),
        (lambda a: {"counts": a.new_ones(3, dtype=torch.int32)}, "counts must be int32"),
        (lambda a: {"counts": a.new_ones(2)}, "counts must be int32"),
        (lambda a: {"counts": [1, 2]}, "counts must be a tensor"),
        (lambda a: {"counts": torch.ones(2, dtype=torch.int32, **META)}, "counts is on meta"),
        (lambda a: {"a_scales": a.new_ones(2, 4, 2)}, "a_scales must have shape"),
        (lambda a: {"multiply": a.new_ones(256)}, "multiply must have shape"),
        (lambda a: {"add": a.double()}, "add must be bfloat16"),
        (lambda a: {"out": a.new_ones(2, 256, 4).mT}, "out must be contiguous"),
        (lambda a: {"out": a.int()}, "out must be bfloat16"),
        (lambda a: {"out": a.half(), "out_dtype": torch.float32}, "out must be torch.float32"),
        (lambda a: {"out": a.to("meta")}, "out is on meta"),
        (lambda a: {"out": a}, "out must not overlap a"),
        (lambda a: {"out_dtype": FP8}, "out_dtype must be"),
        (lambda a: {"expected_rows": -1}, "expected_rows must be"),
    ],
)
def test_masked(device, change, message):
    flat = Flat.random(device, torch.bfloat16, [1, 2], n=256, rows=4)
    good = {"a": flat.a, "weights": ck_moe.shuffle_weights(flat.w), "counts": flat.counts}
    with pytest.raises(ValueError, match=message):
        ck_moe.flatmm_masked(**good | change(flat.a))


def test_contiguous(device):
    flat = Flat.random(device, FP8, [1, 2], rows=4)
    weights = ck_moe.shuffle_weights(flat.w)
    with pytest.raises(ValueError, match="a must have shape"):
        ck_moe.flatmm_contiguous(flat.a, weights, flat.ids)
    with pytest.raises(ValueError, match=r"group_ids must be int32 or int64 of shape \[4\]"):
        ck_moe.flatmm_contiguous(flat.a[0], weights, flat.ids)


def test_fp8_on_a_gpu_without_it(device):
    call = Flat.random(device, FP8, [1, 2], rows=4).caller("masked")
    with recording(TARGETS["sm80"][1]), pytest.raises(ValueError, match="a in float8_e4m3fn needs sm89"):
        call()
