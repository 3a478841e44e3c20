"""Inputs on which other quantized kernels have failed. Most use the default sizes, and so share compiled kernels."""

import math
from dataclasses import replace

import pytest
import torch

import ck_moe
from ck_moe import reference
from ck_moe.limits import find_fault
from tests.kernels import plans
from tests.kernels.layers import assert_same_bits
from tests.kernels.quantized_layers import ONE_OF_EACH, SCHEMES, QuantizedLayer, on_each_path, to_expert


@on_each_path("fp8-cut-64")
def test_a_tensor_parallel_cut_through_a_block(device, name, path):
    """384 rows on two ranks: the second takes the middle block's scale for 64 rows, and the last one's for the rest."""
    w13, w2 = torch.ones(1, 768, 128, device=device), torch.ones(1, 128, 384, device=device)
    along = torch.tensor([1.0, 2, 4])
    whole = QuantizedLayer.of("fp8-block", w13, w2, w13_scales=along.repeat(2)[:, None], w2_scales=along)
    x = torch.full((2, 128), 2.0**-7, dtype=torch.bfloat16, device=device)
    total = 0
    for finer in along.repeat_interleave(2).chunk(2):
        rank = QuantizedLayer.of(name, w13[:, :384], w2[..., :192], "silu", finer.repeat(2)[:, None], finer)
        total += rank.run(x, *to_expert(0, x), plan=path).double()
    by_hand = sum(128 * scale**3 / (1 + math.exp(-scale)) for scale in (1, 2, 4))
    torch.testing.assert_close(whole.expected(x, *to_expert(0, x)), torch.full_like(total, by_hand))
    torch.testing.assert_close(total, torch.full_like(total, by_hand), rtol=0.01, atol=0)


@pytest.mark.parametrize("path", plans.paths(SCHEMES["fp8-block"]))
@pytest.mark.parametrize(("depth", "expected"), [(256, 128 + 8 * 128), (160, 128 + 8 * 32)])
def test_a_step_along_the_depth_never_takes_one_scale_for_two_blocks(device, path, depth, expected):
    """Each GEMM sums `depth` ones, whose scales are 1 and then 8, in steps of 256 unless the plan is refused."""
    w13, w2 = torch.ones(2, depth, depth, device=device), torch.ones(2, depth, depth, device=device)
    w13[1] = w2[1] = math.nan  # stored right after the first expert
    scales = torch.tensor([1.0, 8])
    layer = QuantizedLayer.of("fp8-block", w13, w2, "relu2_no_mul", scales, scales)
    x = torch.ones(1, depth, dtype=torch.bfloat16, device=device)
    plan = plans.with_depth(plans.fitted(path, layer.problem()), 256)
    if find_fault(plan, layer.problem()):
        with pytest.raises(ValueError, match="plan cannot run"):
            ck_moe.fused_experts(x, layer.prepare(), *to_expert(0, x), plan=plan)
        plan = path
    out = layer.run(x, *to_expert(0, x), plan=plan).double()
    torch.testing.assert_close(out, torch.full_like(out, expected**3), rtol=2**-7, atol=0)


@on_each_path(*ONE_OF_EACH)
def test_rows_of_zero_nan_and_infinity_in_one_tile(device, name, path):
    layer = QuantizedLayer.random(device, name)
    x = layer.input(4)
    clean = layer.check(x, *to_expert(0, x), plan=path)
    x[1], x[2], x[3] = 0, math.nan, math.inf
    out = layer.run(x, *to_expert(0, x), plan=path)
    assert_same_bits(out[0], clean[0])
    assert (out[1] == 0).all()
    assert not out[2:].isfinite().any()


@on_each_path(*ONE_OF_EACH, skip="one-kernel")
def test_groups_from_empty_to_just_over_a_tile(device, name, path):
    layer = QuantizedLayer.random(device, name)
    for counts in ([0, 1, 8, 15], [16, 17, 63, 65], [127, 0, 129, 0]) if device.type == "cuda" else ([0, 1, 32, 33],):
        ids = torch.repeat_interleave(torch.tensor(counts))
        x = layer.input(len(ids))
        layer.check(x, *to_expert(ids[torch.randperm(len(ids))], x), plan=path)


@on_each_path("fp8-tensor-fp16")
def test_gate_and_up_keep_their_own_scales(device, name, path):
    w13, w2 = torch.zeros(4, 512, 256, device=device), torch.zeros(4, 256, 256, device=device)
    w13[:, 0, 0] = w13[:, 256, 0] = w2[:, 0, 0] = 1
    layer = QuantizedLayer.of(name, w13, w2, w13_scales=torch.tensor([[1.0], [4]]))
    x = torch.eye(1, 256, dtype=torch.float16, device=device)
    torch.testing.assert_close(layer.run(x, *to_expert(0, x), plan=path), 2.924 * x, rtol=2e-3, atol=0)


@on_each_path("fp8-block", "int4")
def test_slots_with_no_expert_add_nothing(device, name, path):
    layer = QuantizedLayer.random(device, name)
    ids = torch.tensor([[0, 1], [-1, -1], [2, -1], [4, 3], [1, 1]], dtype=torch.int32, device=device)
    x, weights = layer.input(5), torch.where((ids >= 0) & (ids < 4), 0.5, math.nan)
    assert (layer.check(x, weights, ids, plan=path)[1] == 0).all()
    assert (layer.run(x, weights, torch.full_like(ids, -1), plan=path) == 0).all()


@on_each_path("fp8-block", "int4", "mxfp4")
@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_bf16_keeps_its_range(device, name, path, scale):
    layer = QuantizedLayer.random(device, name)
    x, weights, ids = layer.batch(8)
    layer.check(x * scale, weights, ids, plan=path)


@on_each_path(*ONE_OF_EACH)
def test_every_run_gives_the_same_bits(device, name, path):
    layer = QuantizedLayer.random(device, name)
    experts, batch = layer.prepare(), layer.batch(3000 if device.type == "cuda" and path != "one-kernel" else 6)
    first, plan = layer.check(*batch, plan=path), plans.fitted(path, experts.problem(2))
    outs = [ck_moe.fused_experts(batch[0], experts, *batch[1:], plan=plan) for _ in range(100 if first.is_cuda else 1)]
    assert_same_bits(torch.stack(outs), first.expand(len(outs), -1, -1))


def test_activations_stay_in_16_bits_unless_the_checkpoint_asks(device):
    layer = QuantizedLayer.random(device, replace(SCHEMES["fp8-block"], quantize_inputs=False))
    x, weights, ids = layer.batch(4096 if device.type == "cuda" else 128)
    error = reference.relative_error(layer.run(x, weights, ids), layer.expected(x, weights, ids))
    assert error.within(reference.PROMISED_ERROR)
