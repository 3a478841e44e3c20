import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ck_moe
from ck_moe import reference
from ck_moe.launch import FLOATS, INTERPRETED, recording
from tests.kernels.layers import assert_same_bits, examples, normal
from tests.kernels.offline import TARGETS, meta
from tests.kernels.test_bad_input import bf16, int32, on

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities

FP8 = torch.float8_e4m3fn


def check(x, smoothing, ids=None, **options):
    """A code may differ from the twin's only at a tie, where fp32 can fall on either side."""
    codes, scales = ck_moe.smooth_quant(x, smoothing, ids, **options)
    twin_codes, twin_scales = reference.smooth_quant(x, smoothing, ids, **options)
    assert (codes.shape, codes.dtype, scales.dtype) == (twin_codes.shape, twin_codes.dtype, torch.float32)
    torch.testing.assert_close(scales.double(), twin_scales, rtol=1e-6, atol=1e-30)
    steps = codes.view(torch.int8).int() - twin_codes.view(torch.int8).int()
    differs = codes.double() != twin_codes.double()
    assert (steps[differs].abs() == 1).all()
    values = x.double() * smoothing.double() if ids is None else x.double()[:, None] * smoothing[ids % len(smoothing)]
    spread = scales.repeat_interleave(128, -1)[..., : x.shape[1]] if options.get("group") else scales[..., None]
    ties = (codes.double() + twin_codes.double()) / 2
    torch.testing.assert_close((values / spread)[differs], ties[differs], rtol=1e-6, atol=0)
    return codes, scales


@examples(40 if INTERPRETED else 8)
@given(
    st.integers(0, 20),
    st.sampled_from([1, 7, 64, 128, 130, 1000]),
    st.sampled_from([None, 1, 3]),
    st.sampled_from(FLOATS),
    st.sampled_from([torch.int8, FP8]),
    st.sampled_from([None, 128]),
)
def test_any_call_matches_the_twin(device, tokens, width, top_k, kind, dtype, group):
    torch.manual_seed(tokens)
    x, smoothing = (
        normal(tokens, width, device=device, dtype=kind),
        normal(4, width, device=device, dtype=torch.float32),
    )
    ids = None if top_k is None else torch.randint(-1, 6, (tokens, top_k), dtype=torch.int32).to(device)
    check(x, smoothing[0] if ids is None else smoothing, ids, dtype=dtype, group=group)


@pytest.mark.parametrize("dtype", [torch.int8, FP8])
def test_rows_wider_than_a_tile(device, dtype):
    x = normal(3, 33_001, device=device)
    x[0, 0], x[1, -1] = 50, -50
    check(x, normal(33_001, device=device), dtype=dtype)


def test_known_codes(device):
    x, smoothing = torch.tensor([[1.0, -2.0, 0.5, 3.0]], device=device), torch.tensor([254.0, 5, 6, 0], device=device)
    codes, scales = check(x, smoothing)
    assert (codes.tolist(), scales.tolist()) == ([[127, -5, 2, 0]], [2.0])


def test_slots_with_no_expert_get_zero_codes_whatever_x_holds(device):
    x = torch.full((2, 130), math.nan, device=device)
    ids = torch.tensor([[-1, 3], [2**32, -(2**32) + 1]], device=device)
    codes, scales = ck_moe.smooth_quant(x, torch.ones(3, 130, device=device), ids)
    assert not codes.any()
    assert ((scales > 0) & (scales < 1e-30)).all()


@pytest.mark.parametrize("width", [130, 33_001])
def test_nan_and_infinity_reach_their_own_scale_only(device, width):
    x, smoothing = normal(3, width, device=device), normal(width, device=device)
    clean = ck_moe.smooth_quant(x, smoothing)
    x[0, 3], x[1, -1] = math.nan, math.inf
    codes, scales = ck_moe.smooth_quant(x, smoothing)
    assert scales[0].isnan()
    assert scales[1].isinf()
    assert_same_bits(codes[2], clean[0][2])
    assert scales[2] == clean[1][2]


def test_strided_inputs(device):
    ids = torch.randint(0, 3, (2, 5)).to(device).T
    check(normal(130, 5, device=device).T, normal(3, 131, device=device)[:, 1:], ids, group=128)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("x must", {"x": bf16(8)}),
        ("x must", {"x": bf16(2, 0)}),
        ("x must", {"x": int32(2, 8)}),
        ("smoothing", {"smoothing": bf16(7)}),
        ("smoothing", {"smoothing": int32(8)}),
        ("smoothing", {"smoothing": bf16(3, 8)}),
        ("smoothing", {"ids": int32(2, 2)}),
        ("smoothing", {"smoothing": bf16(8, device="meta")}),
        ("ids must", {"smoothing": bf16(3, 8), "ids": bf16(2, 2)}),
        ("ids must", {"smoothing": bf16(3, 8), "ids": int32(3, 2)}),
        ("ids is on", {"smoothing": bf16(3, 8), "ids": int32(2, 2, device="meta")}),
        ("dtype", {"dtype": torch.uint8}),
        ("group", {"group": 64}),
    ],
)
def test_bad_input(device, message, change):
    with pytest.raises(ValueError, match=message):
        ck_moe.smooth_quant(**on(device, {"x": bf16(2, 8), "smoothing": bf16(8)} | change))


def test_fp8_is_refused_on_a_gpu_without_it():
    with recording(TARGETS["sm80"][1]), pytest.raises(ValueError, match="sm89"):
        ck_moe.smooth_quant(meta(2, 8), meta(8), dtype=FP8)


@pytest.mark.gpu
def test_offsets_past_2_to_the_31(device):
    x, smoothing = normal(2**16 + 1, 4096, device=device), normal(4, 4096, device=device)
    ids = torch.randint(0, 4, (len(x), 8), device=device)
    codes, scales = ck_moe.smooth_quant(x, smoothing, ids)
    last_codes, last_scales = check(x[-1:], smoothing, ids[-1:])
    assert_same_bits(codes[-1:], last_codes)
    assert_same_bits(scales[-1:], last_scales)
