"""Checkpoints that other MoE layers have misread: odd sizes, square matrices and clamps."""

import contextlib

import pytest
import torch

from tests.plugin.bare_layer import (
    DEVICE,
    LoadedLayer,
    assert_as_promised,
    build,
    call,
    inputs,
    load_matrices,
    process,
    quant_config,
    random_weights,
    seeded,
)
from tests.plugin.quantizers import Fp8

pytestmark = pytest.mark.usefixtures("config")


@contextlib.contextmanager
def poisoned_allocations():
    """In this mode torch fills uninitialised floats with NaN, and integers with their largest value."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert torch.empty(1, device=DEVICE).isnan().all()
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("hidden", [128, 2688, 2880])
@pytest.mark.parametrize("intermediate", [80, 88, 176, 224, 232, 360, 704])
def test_padding_is_zero_after_a_load_and_a_reload(hidden, intermediate):
    with poisoned_allocations():
        runner = build(experts=2, hidden=hidden, intermediate=intermediate)
        loads = [random_weights(runner, seed) for seed in range(2)]
        for plain in loads:
            load_matrices(runner, plain, range(2))
            process(runner)
            for name, matrix in plain.items():
                assert getattr(runner.routed_experts, name).count_nonzero() == matrix.count_nonzero()
    x, logits = inputs(4, hidden, experts=2)
    output = call(runner, x, logits)
    assert output.shape == (4, hidden)
    assert_as_promised(output, LoadedLayer(runner, plain).expected(x, logits))


@pytest.mark.parametrize(
    ("options", "gate", "up", "expected"),
    [
        ({"swiglu_limit": 10.0}, 20, 20, 100),
        ({"activation": "swigluoai", "swiglu_limit": 7.0}, 20, -20, -42),
        ({}, 1, 3, 2.193),
    ],
    ids=["clamp", "gpt-oss", "gate-first"],
)
def test_a_probe_through_the_real_layer(options, gate, up, expected):
    runner = build(hidden=128, intermediate=128, **options)
    plain = {name: torch.zeros_like(matrix) for name, matrix in random_weights(runner).items()}
    up_row = 1 if options.get("activation") == "swigluoai" else 128  # whose rows are interleaved
    plain["w13_weight"][:, 0, 0], plain["w13_weight"][:, up_row, 0], plain["w2_weight"][:, 0, 0] = gate, up, 1
    x = torch.eye(1, 128, device=DEVICE, dtype=torch.bfloat16)
    output = LoadedLayer.of(runner, plain)(x, torch.zeros(1, 8, device=DEVICE))
    torch.testing.assert_close(output, expected * x, rtol=2**-8, atol=0)


@pytest.mark.parametrize("transposed", [False, True], ids=["out-in", "in-out"])
@pytest.mark.parametrize("intermediate", [128, 256], ids=["square-gate-up", "square-down"])
@pytest.mark.parametrize("scaled", [False, True], ids=["bf16", "fp8"])
def test_square_matrices_lie_as_the_architecture_says(scaled, intermediate, transposed):
    scales = torch.tensor([[1.0, 2], [4, 8]], device=DEVICE)
    shapes = {"gate_up_proj": (2 * intermediate, 256), "down_proj": (256, intermediate)}
    stored, exact = {}, []
    for seed, (name, (rows, depth)) in enumerate(shapes.items()):
        values = seeded(seed, 8, rows, depth, std=1 / 32).to(torch.float8_e4m3fn)
        blocks = scales.repeat(8, 2, 1)[:, : rows // 128, : depth // 128]
        exact.append(values.bfloat16() * blocks.repeat_interleave(128, 1).repeat_interleave(128, 2).bfloat16())
        stored |= {name: values, f"{name}_scale_inv": blocks} if scaled else {name: exact[-1]}
    settings = quant_config(Fp8().config) if scaled else None
    runner = build(
        hidden=256, intermediate=intermediate, quant_config=settings, is_fused_checkpoint_transposed=transposed
    )
    tensors = [(name, (tensor.mT if transposed else tensor).contiguous()) for name, tensor in stored.items()]
    assert list(runner.routed_experts.load_weights(tensors))
    process(runner)
    x, logits = inputs(4, 256)
    expected = LoadedLayer(runner, dict(zip(("w13_weight", "w2_weight"), exact, strict=True))).expected(x, logits)
    assert_as_promised(call(runner, x, logits), expected)
