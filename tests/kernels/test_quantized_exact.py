"""Where every sum is exact, so is the result.

ptxas can reuse a register that a pipelined wgmma has yet to read. That spoils a few weights, which an error bound
would miss, and it depends on the plan.
"""

import operator

import pytest
import torch

import ck_moe
from ck_moe import reference
from ck_moe.rule_of_thumb import guess_plan
from tests.kernels import plans
from tests.kernels.layers import poisoned_call
from tests.kernels.quantized_layers import SCHEMES, QuantizedLayer, on_each_path, pack_nibbles, stack, to_expert
from tests.kernels.shipped import GRID_PROBLEMS, shipped_plans
from vllm_ck_moe.bench.shapes import GRID_TOKENS

NONZERO_INPUTS = 24  # in a row; more would take the second GEMM's sums past fp32's 24 bits


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0)


def integer_layer(device, scheme, **sizes):
    """Values from -3 to 3, and scales that are powers of two."""

    def scales(depth, shape):
        return 2.0 ** torch.randint(-4, -2, shape)

    return QuantizedLayer.build(scheme, lambda numbers: (1.5 * numbers).round().clamp(-3, 3), scales, device, **sizes)


def exact_answer(layer, x, ids):
    """For one expert a token, with weight 1. It rounds where every path does: after the activation, and at the end."""
    scheme, out = layer.scheme, torch.zeros_like(x)
    for expert in range(layer.count):
        one, rows = layer.with_parts(operator.itemgetter(slice(expert, expert + 1))), ids[:, 0] == expert
        w13 = reference.dequantize(one.w13, scheme.format, scheme.w13_block, layer.activation.gated)[0]
        w2 = reference.dequantize(one.w2, scheme.format, scheme.w2_block, False)[0]
        hidden = reference.activate(x[rows].double() @ w13.T, layer.activation).to(x.dtype)
        out[rows] = (hidden.double() @ w2.T).to(x.dtype)
    return out


def assert_exact(layer, plan, tokens, top_k=2):
    experts, device = layer.prepare(), layer.device
    rounds = 5 if device.type == "cuda" else 1  # A race shows only now and then.
    signs = torch.randint(2, (rounds * tokens, layer.hidden), device=device) * 2 - 1
    x = (signs * (torch.rand(signs.shape, device=device) < NONZERO_INPUTS / layer.hidden)).to(layer.scheme.dtype)
    weights, ids = to_expert(torch.multinomial(8.0 ** torch.arange(layer.count), len(x), replacement=True), x, top_k)
    expected = exact_answer(layer, x, ids)
    assert expected.isfinite().all()
    assert (expected != 0).float().mean() > 0.9
    batches = zip(x.split(tokens), weights.split(tokens), ids.split(tokens), strict=True)
    outs = [poisoned_call(ck_moe.fused_experts, rows, experts, *routes, plan=plan) for rows, *routes in batches]
    assert_equal(torch.cat(outs), expected)


@on_each_path(
    "fp8-block", "fp8-tensor-fp16", "int8", "int4", "int4-32-zeros", "int4-64-zeros-fp16", "mxfp4", skip="quantizing"
)
def test_every_code_in_both_matrices(device, name, path):
    """One matrix holds every code at every place in a word. The other is an identity, and so is x."""
    scheme, size = SCHEMES[name], 256
    codes = (torch.arange(size)[:, None] + 7 * torch.arange(size)).to(device, torch.uint8)[None]
    if scheme.format == "fp8":
        values = codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn)  # all but NaN
    else:
        values = codes.view(torch.int8) if scheme.format == "int8" else pack_nibbles(codes & 15)

    def scales(shape):
        exponents = torch.arange(shape.numel()).view(shape)
        if scheme.bits == 4 and scheme.dtype == torch.bfloat16:  # up to the largest that each takes
            return 2.0 ** (exponents % (121 if name == "mxfp4" else 114) - 87).double()
        return 2.0 ** (exponents % 5 - 2)

    def zeros(shape):
        return torch.arange(shape[1])[:, None].expand(shape) // 15 % 17

    tested, eye = stack(values, scheme, scheme.w2_block, 1, scales, zeros), torch.eye(size, device=device)[None]
    x = eye[0, : 32 if device.type == "cpu" else size].to(scheme.dtype)
    expected = reference.dequantize(tested, scheme.format, scheme.w2_block, False)[0].T[: len(x)]
    for matrix in ("w13", "w2"):
        layer = QuantizedLayer.of(scheme, torch.cat([0 * eye, eye], 1), eye, "relu2")
        layer.w13_bias = torch.cat([eye.sum(1), 0 * eye.sum(1)], 1).to(scheme.dtype)  # The gate passes all.
        for part, wanted in zip(getattr(layer, matrix)[:3], tested[:3], strict=True):
            if part is not None:
                part[:, -wanted.shape[1] :] = wanted
        outs = [layer.run(rows, *to_expert(0, rows), plan=path) for rows in x.split(plans.ONE_KERNEL_TOKENS)]
        assert_equal(torch.cat(outs), expected)


@on_each_path(
    "fp8-cut-32-fp16", "fp8-channel", "int8-group-fp16", "int4-32-zeros", "int4-32-fp16", "bf12", skip="quantizing"
)
def test_pipelines_that_take_more_steps_than_they_have_stages(device, name, path):
    on_gpu = device.type == "cuda"
    sizes = {"hidden": 1280, "intermediate": 768} if on_gpu else {"hidden": 256, "intermediate": 128}
    layer = integer_layer(device, SCHEMES[name], experts=2, activation="relu2", **sizes)
    assert_exact(layer, path, 1500 if on_gpu and path != "one-kernel" else plans.ONE_KERNEL_TOKENS)


def distinct_decoding_plans():
    """Those of the shipped tables, then those that the rule of thumb picks for the same layers."""
    guessed = [(problem, guess_plan(problem, tokens)) for problem in GRID_PROBLEMS for tokens in GRID_TOKENS]
    cases = {}
    for problem, plan in [*((problem, plan) for _, problem, _, plan in shipped_plans()), *guessed]:
        if problem.scheme is not None and not plans.quantizes(plan):
            name = f"{problem.scheme.format}-{problem.hidden}x{problem.intermediate}-{len(cases)}"
            cases.setdefault(
                (problem.scheme, plans.inner_loops(plan)), pytest.param(problem, plan, id=name, marks=plans.ON_HOPPER)
            )
    return list(cases.values())


@pytest.mark.parametrize(("problem", "plan"), distinct_decoding_plans())
def test_each_plan_that_the_library_picks(device, problem, plan):
    sizes = {"experts": 3, "hidden": problem.hidden, "intermediate": problem.intermediate}
    layer = integer_layer(device, problem.scheme, activation="relu2" if problem.gated else "relu2_no_mul", **sizes)
    # With many tokens the groups are about 20, 160 and 1,300 rows long.
    top_k = problem.top_k if isinstance(plan, plans.VectorPlan) else 2  # Its warps share out the token's experts.
    assert_exact(layer, plan, getattr(plan, "tokens", 1500), top_k)
