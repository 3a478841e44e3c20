"""The Gluon kernels against their portable twins. On small integers every sum is exact, so the bits must agree."""

import pytest
import torch

from tests.kernels import plans
from tests.kernels.layers import Layer, assert_accurate

pytestmark = plans.ON_HOPPER

# Each GEMM takes more steps than its pipeline has stages.
LAYERS = {
    "aligned": {"hidden": 1024, "intermediate": 384, "activation": "relu2"},
    "odd-fp16": {"hidden": 416, "intermediate": 368, "activation": "relu2", "bias": True, "dtype": torch.float16},
    "gate-only": {"hidden": 576, "intermediate": 384, "activation": "relu2_no_mul", "bias": True},
}
CASES = [
    (name, kind)
    for name in plans.HOPPER_TWINS
    for kind in LAYERS
    if (name, kind) != ("one-kernel-32", "gate-only")  # 32 rows are too few for wgmma
]


def small_integers(like):
    """-1, 0 and 1, mostly 0, so that even fp16 cannot overflow."""
    return (like.float() / like.float().std()).div(2.4).round().clamp(-1, 1).to(like.dtype)


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_equal_to_the_portable_kernel(device, name, kind):
    hopper, portable, tokens = plans.HOPPER_TWINS[name]
    layer = Layer.random(device, **LAYERS[kind])
    for tensor in (layer.w13, layer.w2, layer.w13_bias, layer.w2_bias):
        if tensor is not None:
            tensor.copy_(small_integers(tensor))
    x = small_integers(layer.input(tokens))
    weights = torch.tensor([0.25, 0.5], device=device).repeat(tokens, 1)
    # Groups from a few rows to thousands, some slots with no expert, and some experts named twice.
    popularity = torch.tensor([3, 400, 1, 0, 90, 200, 20, 0.3, 150])
    ids = (torch.multinomial(popularity.expand(tokens, -1), 2, replacement=True) - 1).int().to(device)

    expected = layer.run(x, weights, ids, plan=portable)
    for _ in range(10):  # A race shows only now and then.
        torch.testing.assert_close(layer.run(x, weights, ids, plan=hopper), expected, rtol=0, atol=0)
    assert_accurate(expected, layer.expected(x, weights, ids))
