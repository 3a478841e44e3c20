"""fp8 on small and uneven groups, and at the edges of its scales' blocks."""

import math

import pytest
import torch

import ck_moe
from ck_moe.batched_chain import choose_batched_plan
from tests.kernels import plans, test_batched
from tests.kernels.flat_cases import FORMS, FP8, PIPELINES, Flat, plan_for
from tests.kernels.layers import Layer
from tests.kernels.quantized_layers import QuantizedLayer, on_each_path
from tests.kernels.shipped import shipped_plans

COUNTS = [0, 1, 8, 15, 16, 17, 63, 65]
SIZES = {"experts": len(COUNTS), "hidden": 128, "intermediate": 128}


def uneven_batch(layer, device):
    ids = torch.repeat_interleave(torch.tensor(COUNTS))
    ids = ids[torch.randperm(len(ids))].int().to(device)
    return layer.input(len(ids)), torch.ones(len(ids), 1, device=device), ids[:, None]


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("depth", "expected"), [(256, 1152), (160, 384)])
def test_one_gemm_keeps_two_scales_apart_and_reads_nothing_past_its_weights(device, pipeline, form, depth, expected):
    a, w = (torch.ones(2, 128, depth, device=device) for _ in range(2))
    a[1] = w[1] = math.nan  # stored right after the first group
    scales = {"scales": torch.tensor([1.0, 8], device=device).repeat(2, 1, 1)}
    counts = torch.tensor([4, 0], dtype=torch.int32, device=device)
    flat = Flat(a.to(FP8), w.to(FP8), counts, scales, {"a_scales": torch.ones(2, 128, 2, device=device)})
    assert flat.run(form, plan_for(pipeline, FP8)).tolist() == [[expected] * 128] * 4


@pytest.mark.parametrize("expected_rows", [1, 8, 17, 65])
def test_the_masked_gemm_with_each_tile(device, expected_rows):
    flat = Flat.random(device, FP8, COUNTS, n=128, k=128, rows=65, scales="blocks", whole=True)
    out = flat.with_dead_rows_poisoned().run("masked", expected_rows=expected_rows)
    assert torch.equal(out, flat.expected().bfloat16())


def test_the_batched_layer_with_each_plan(device):
    layer = QuantizedLayer.random(device, "fp8-block", **SIZES)
    x, problem = test_batched.grouped_input(layer, len(COUNTS), 65), layer.problem(1)
    for expected_rows in ck_moe.batched_warmup_rows(problem, 65):
        out = test_batched.run(layer, x, COUNTS, expected_rows=expected_rows)
        layer.assert_right(out, test_batched.as_batch(x, COUNTS), choose_batched_plan(problem, expected_rows).quantize)


@on_each_path("fp8-block", skip="one-kernel")
def test_the_layer_on_each_path(device, name, path):
    layer = QuantizedLayer.random(device, name, **SIZES)
    layer.check(*uneven_batch(layer, device), plan=path)


def shipped_tiles():
    """Each plan of the tables that can take a batch of this size, less those that differ only in their walk."""
    distinct = {
        (problem.scheme, plans.inner_loops(plan)): name
        for name, problem, _, plan in shipped_plans()
        if isinstance(plan, plans.GroupedPlan)
    }
    return [pytest.param(*case, id=name, marks=plans.ON_HOPPER) for case, name in distinct.items()]


@pytest.mark.parametrize(("scheme", "plan"), shipped_tiles())
def test_the_layer_with_each_shipped_tile(device, scheme, plan):
    layer = Layer.random(device, **SIZES) if scheme is None else QuantizedLayer.random(device, scheme, **SIZES)
    layer.check(*uneven_batch(layer, device), plan=plan)
