import math

import pytest
import torch

from ck_moe import Activation, reference
from tests.kernels import plans
from tests.kernels.layers import Layer

ACTIVATIONS = {
    **{name: Activation.named(name) for name in ("silu", "gelu", "gelu_tanh", "relu2", "swigluoai", "swiglustep")},
    **{f"{kind}_no_mul": Activation.named(f"{kind}_no_mul") for kind in ("silu", "gelu", "gelu_tanh", "relu2")},
    "silu-clamped": Activation.named("silu", limit=10),
    "swigluoai_uninterleave": Activation.named("swigluoai_uninterleave", limit=3, alpha=1.5, beta=0.5),
    "swiglustep-2": Activation.named("swiglustep", limit=2),
    "situ": Activation.named("situ", gate_cap=4),
    "situ-capped-up": Activation.named("situ", gate_cap=4, up_cap=25),
}
GATES = [-120, -30, -8, -3, -1, -0.3, -0.01, 0, 1e-4, 0.05, 0.39, 0.41, 1, 2.5, 7.5, 120]
UPS = [-120, -8, -0.3, 0.001, 1, 2.6, 11, 400]


def evaluate(device, activation, gates, ups, plan, dtype=torch.bfloat16):
    """f(gate, up) for up to 128 pairs: the input is one-hot and the down matrix is the identity."""
    layer = Layer.zeros(device, activation=activation, dtype=dtype)
    layer.w13[0, : len(gates), 0] = torch.tensor(gates)
    if activation.gated:
        layer.w13[0, 128 : 128 + len(ups), 0] = torch.tensor(ups)
    layer.w2[0] = torch.eye(128)
    x = torch.eye(1, 128, device=device, dtype=dtype)
    weights, ids = torch.eye(1, 2, device=device), torch.tensor([[0, 1]], dtype=torch.int32, device=device)
    return layer.run(x, weights, ids, plan=plan)[0, : len(gates)], layer.w13[0, :, 0]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_value_in_fp32_across_clamps_and_tails(device, name):
    """bf16 rounding would hide one GELU standing in for the other."""
    gates, ups = zip(*((gate, up) for gate in GATES for up in UPS), strict=True)
    actual, projected = evaluate(device, ACTIVATIONS[name], gates, ups, plans.ONE_KERNEL, torch.float32)
    scale = torch.tensor(ups, device=device).abs().clamp(min=1) if ACTIVATIONS[name].gated else 1
    expected = reference.activate(projected, ACTIVATIONS[name])
    torch.testing.assert_close(actual.double() / scale, expected / scale, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "gate", "up", "expected"),
    [
        ("silu", 1, 3, 2.193),
        ("silu-clamped", 20, 20, 100),
        ("swigluoai", 20, -20, -42),
        ("relu2_no_mul", 3, 0, 9),
    ],
)
def test_known_values_on_every_path(device, plan, name, gate, up, expected):
    actual, _ = evaluate(device, ACTIVATIONS[name], [gate], [up], plan)
    assert actual.item() == pytest.approx(expected, rel=2**-8)


@pytest.mark.parametrize("name", ["gelu", "swiglustep-2", "situ-capped-up"])
def test_whole_layers_on_the_grouped_paths(device, grouped_plan, name):
    layer = Layer.random(device, activation=ACTIVATIONS[name])
    x, weights, ids = layer.batch(5)
    layer.check(4 * x, weights, ids, plan=grouped_plan)


def test_a_clamp_does_not_hide_nan(device, plan):
    actual, _ = evaluate(device, ACTIVATIONS["silu-clamped"], [math.nan], [1], plan)
    assert actual.isnan().all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mish", {}, "unknown activation 'mish'"),
        ("gelu", {"limit": 7}, "takes no limit"),
        ("silu", {"alpha": 2}, "takes no alpha"),
        ("silu_no_mul", {"limit": 7}, "takes no limit"),
        ("silu", {"limit": -1}, "limit"),
        ("swigluoai", {"beta": math.nan}, "beta"),
        ("situ", {}, "gate_cap"),
    ],
)
def test_bad_activations_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        Activation.named(name, **options)
