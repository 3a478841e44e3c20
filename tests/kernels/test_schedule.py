"""The rule of thumb and the workspace, for GPUs that are only described."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ck_moe
from ck_moe.launch import Device
from ck_moe.layout import round_up
from ck_moe.limits import find_fault
from ck_moe.plans import OneKernelPlan
from tests.kernels import plans
from tests.kernels.layers import around_switches, examples
from tests.kernels.offline import TARGETS, MetaLayer, meta
from tests.kernels.quantized_layers import ANY_SCHEME, ONE_OF_EACH, SCHEMES, on_each_path
from tests.kernels.shipped import GRID_PROBLEMS
from vllm_ck_moe.bench.shapes import NAMED_SHAPES

H100 = TARGETS["sm90"][1]
DEVICES = [*(device for _, device in TARGETS.values()), Device("sm90", 78, 232_448), Device("sm89", 128, 101_376)]
SIZES = st.integers(1, 8192) | st.integers(1, 256).map(lambda blocks: 32 * blocks)


@st.composite
def problems(draw):
    experts, ranks = draw(st.integers(1, 1024)), draw(st.sampled_from([1, 1, 2, 8]))
    top_k = draw(st.integers(1, min(32, experts * ranks)))
    dtype, device = (
        draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32])),
        draw(st.sampled_from(DEVICES)),
    )
    problem = ck_moe.Problem(
        experts, top_k, draw(SIZES), draw(SIZES), draw(st.booleans()), dtype, experts * ranks, device
    )
    if draw(st.booleans()):
        return problem
    scheme = draw(ANY_SCHEME)
    hidden, intermediate = (
        round_up(size, 1 if scheme.bits == 8 else 2) for size in (problem.hidden, problem.intermediate)
    )
    smoothed = scheme.format == "int8" and draw(st.booleans())
    return replace(
        problem, hidden=hidden, intermediate=intermediate, dtype=scheme.dtype, scheme=scheme, smoothed=smoothed
    )


@examples(800)
@given(problems())
def test_every_problem_has_a_plan_that_can_run(problem):
    for tokens in around_switches(problem, 2**20):
        plan = ck_moe.choose_plan(problem, tokens)
        assert find_fault(plan, problem) is None
        assert not isinstance(plan, OneKernelPlan) or tokens <= plan.tokens


@examples(80)
@given(problems())
def test_the_workspace_never_shrinks_with_more_tokens(problem):
    sizes = [ck_moe.workspace_bytes(problem, tokens) for tokens in [0, *around_switches(problem, 20_000)]]
    assert sizes == sorted(sizes)


def named_layer(name):
    shape = NAMED_SHAPES[name]
    return MetaLayer(H100, shape.experts, shape.top_k, shape.hidden, shape.intermediate)


@pytest.mark.parametrize("name", NAMED_SHAPES)
@pytest.mark.parametrize("most", [24, 8192])
def test_one_workspace_serves_every_smaller_batch(name, most):
    layer = named_layer(name)
    workspace = meta(ck_moe.workspace_bytes(layer.problem, most), dtype=torch.uint8)
    for tokens in {*range(1, 25), *around_switches(layer.problem, most)}:
        assert layer.launches(tokens, workspace=workspace)


@pytest.mark.parametrize("name", NAMED_SHAPES)
@pytest.mark.parametrize("tokens", [2048, 16384])
def test_no_more_workspace_than_vllms_triton_experts(name, tokens):
    problem = named_layer(name).problem
    widths = max(problem.intermediate, problem.hidden) + max(2 * problem.intermediate, problem.hidden)
    assert ck_moe.workspace_bytes(problem, tokens) <= 2 * tokens * problem.top_k * widths


@pytest.mark.parametrize(
    "problem", GRID_PROBLEMS, ids=lambda problem: f"{problem.scheme.format}-{problem.hidden}x{problem.intermediate}"
)
def test_quantized_layers_of_real_models_run_the_hopper_kernels_in_no_more_workspace(problem):
    for tokens in (1, 16384):
        assert plans.pipelines(ck_moe.choose_plan(problem, tokens)) == {"hopper"}
    assert ck_moe.workspace_bytes(problem, 16384) <= 1.1 * ck_moe.workspace_bytes(replace(problem, scheme=None), 16384)


@on_each_path(*ONE_OF_EACH)
def test_on_hopper_the_tests_of_each_format_force_the_gluon_kernels(name, path):
    problem = MetaLayer(H100, 4, 2, 256, 256, scheme=SCHEMES[name]).problem
    assert plans.pipelines(plans.fitted(path, problem)) == {"hopper"}
