"""Lists of random GEMMs in each layout, and a way to force each shipped plan on them."""

from unittest import mock

import pytest
import torch

from ck_moe.lists import plans
from tests.kernels.flat_cases import operand
from tests.kernels.layers import bits
from tests.kernels.plans import ON_HOPPER

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
LAYOUTS = ("rr", "rc", "cr", "cc")  # of a and b: row-major or column-major
PLANS = [
    pytest.param(plans.SMALL, id="small"),
    pytest.param(plans.LARGE, id="large", marks=pytest.mark.gpu),
    pytest.param(plans.HOPPER, id="hopper", marks=ON_HOPPER),
]


def forced(plan):
    return mock.patch.object(plans, "is_filled", lambda each, *_: each == plan)


def matrix(rows, columns, major, dtype, device, whole=True, offset=0, step=1):
    """A view with NaN all round it. Its lines start `offset` elements past a multiple of 16 bytes."""
    if major == "c":
        return matrix(columns, rows, "r", dtype, device, whole, offset, step).T
    store = torch.empty(rows + 1, (offset + columns * step) // 16 * 16 + 16, dtype=dtype, device=device)
    bits(store).fill_(0x7F if dtype == FP8 else 0xFF)
    view = store[:rows, offset : offset + columns * step : step]
    return view.copy_(operand(rows, columns, dtype=dtype, device=device, whole=whole))


def gemms(sizes, layout, dtype, device, **options):
    a = [matrix(m, k, layout[0], dtype, device, **options) for m, _, k in sizes]
    return a, [matrix(k, n, layout[1], dtype, device, **options) for _, n, k in sizes]


def assert_exact(outs, expected):
    for i, (out, exact) in enumerate(zip(outs, expected, strict=True)):
        torch.testing.assert_close(out, exact.to(out.dtype), rtol=0, atol=0, msg=lambda text, i=i: f"group {i}: {text}")
