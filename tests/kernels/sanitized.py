"""Calls that between them launch every kernel, on ragged sizes and buffers with no slack.

`python -m tests.kernels.sanitized CASE` makes one case's calls on the GPU. With no argument, it prints the kernels that
the cases launch on an H100.
"""

import json
import sys
from dataclasses import replace
from functools import partial

import torch

import ck_moe
from ck_moe.gate import gate_logits
from ck_moe.launch import recording
from ck_moe.lists import plans as list_plans
from ck_moe.plans import OneKernelPlan
from tests.kernels import flat_cases, list_cases, plans
from tests.kernels.flat_cases import FP8, Flat, operand
from tests.kernels.layers import Layer, normal
from tests.kernels.offline import H100
from tests.kernels.quantized_layers import QuantizedLayer
from vllm_ck_moe.bench.hashes import hash_kernels

BF16 = torch.bfloat16
# More steps than stages, more pieces of work than blocks, and down GEMMs of one lap, so that all of a ring is reused.
SIZES = {"experts": 36, "hidden": 800, "activation": "swigluoai", "bias": True}


def run_layer(layer, experts, plan):
    device, count = experts.w13.device, len(experts.w13)
    problem = experts.problem(4, count + 4)
    expert_map = torch.arange(-4, count, dtype=torch.int32).clamp(min=-1).to(device)
    best = plans.fitted(plan, problem)
    fed = [replace(best, feeders=True)] if isinstance(best, OneKernelPlan) and best.pipeline == "hopper" else []
    for fitted in dict.fromkeys([best, *fed, plans.fitted(plan, problem, ["portable"])]):
        tokens = plans.ROUTED_INSIDE - 1 if hasattr(fitted, "tokens") else 141
        logits = normal(tokens, count + 4, device=device)
        logits[:, -1] += 9  # One expert takes several tiles.
        ck_moe.fused_moe(layer.input(tokens), experts, logits, ck_moe.Routing(4), expert_map, plan=fitted)


def sixteen_bits(device):
    layer = Layer.random(device, intermediate=248, **SIZES)
    experts = layer.prepare()
    for plan in (plans.VECTOR, plans.ONE_KERNEL, plans.HOPPER_ONE_KERNEL, plans.GROUPED, plans.HOPPER_GROUPED):
        run_layer(layer, experts, plan)


def quantized(name, intermediate, device):
    layer = QuantizedLayer.random(device, name, intermediate=intermediate, smoothed=name == "int8", **SIZES)
    experts = layer.prepare()
    for path in plans.paths(layer.scheme) + [plans.VECTOR] * (name != "int8"):
        run_layer(layer, experts, path)
    for tokens in (1, 150):  # The library's own plans multiply short tiles with mma.sync.
        x, weights, ids = layer.batch(tokens)
        ck_moe.fused_experts(x, experts, weights, ids)


def routing_and_sort(device):
    gate_logits(normal(7, 2888, device=device), normal(161, 2888, device=device), normal(161, device=device))
    grouped = {"scoring": "sigmoid", "bias": normal(160, device=device).float(), "num_groups": 8, "top_groups": 3}
    ck_moe.route(normal(37, 160, device=device), 6, **grouped)
    for tokens in (5, *(edge // 3 + 1 for edge in plans.SORT_EDGES)):
        weights, ids = ck_moe.route(normal(tokens, 60, device=device), 3)
        ck_moe.sort_slots(ids, 60, 16, weights=weights)


def flatmm(device):
    for dtype, scales, form in ((BF16, "lines", "masked"), (FP8, "blocks", "contiguous")):
        flat = Flat.random(device, dtype, [0, 1, 17, 256, 129], n=200, k=656, rows=256, scales=scales, extras=True)
        for pipeline in ("portable", "hopper", "thin"):
            with flat_cases.forced(flat_cases.plan_for(pipeline, dtype)):
                flat.caller(form)()


def batched(device):
    layer = QuantizedLayer.random(device, "fp8-block", hidden=640)
    experts, counts = layer.prepare(), torch.tensor([0, 70, 1, 17], dtype=torch.int32).to(device)
    x, scales = layer.input(4 * 70).unflatten(0, (4, 70)), torch.ones(4, 70, 5, device=device)
    for path in ("grouped", "quantizing"):
        plan = plans.fitted(path, experts.problem(1))
        ck_moe.batched_experts(x.to(FP8), experts, counts, x_scales=scales, plan=plan)


def lists(device):
    matrix = partial(operand, device=device, whole=True)
    for plan, dtype, split_k in (
        (list_plans.SMALL, BF16, 3),
        (list_plans.HOPPER, BF16, 1),
        (list_plans.HOPPER, FP8, 1),
    ):
        sizes = (130, 264, 656), (9, 21, 37), (1, 8, 16)
        a, b = [matrix(m, k, dtype=dtype) for m, _, k in sizes], [matrix(n, k, dtype=dtype).T for _, n, k in sizes]
        with list_cases.forced(plan):
            ck_moe.grouped_gemm(a, b, split_k=split_k)
    weights = ck_moe.shuffle_weights(matrix(200, 656, dtype=FP8))
    ck_moe.flatmm_list([matrix(rows, 656, dtype=FP8) for rows in (3, 70)], [weights, weights])
    a, b, out = (matrix(64, 64, dtype=BF16) for _ in range(3))
    problems = torch.tensor([[64, 64, 64, 0, 64, 1, 0, 64, 1, 0, 64, 1]]).to(device)
    ck_moe.grouped_gemm_persistent(a, b, out, problems)


def rowwise(device):
    for shape, dims in (((33, 1000), 1), ((3, 50257), 1), ((70001, 24), 0), ((5, 7, 9, 50), (1, 3))):
        ck_moe.softmax(normal(*shape, device=device), dims)
    ids = torch.tensor([[0, -1], [2, 1], [1, 2]], dtype=torch.int32).to(device)
    ck_moe.smooth_quant(normal(3, 20000, device=device), normal(20000, device=device))
    ck_moe.smooth_quant(normal(3, 2880, device=device), normal(3, 2880, device=device), ids, dtype=FP8, group=128)


def overrun(device):
    """A fault on purpose: nothing checks a persistent list against its buffers."""
    a, b, out = (operand(64, 64, dtype=BF16, device=device, whole=True) for _ in range(3))
    ck_moe.grouped_gemm_persistent(a, b, out, torch.tensor([[65, 64, 64, 0, 64, 1, 0, 64, 1, 0, 64, 1]]).to(device))


CASES = {
    "16-bit": sixteen_bits,
    **{name: partial(quantized, name, 384) for name in ("fp8-block", "int8", "int4-32-zeros", "mxfp4", "bf12")},
    "bf12-strips": partial(quantized, "bf12", 360),
    **{case.__name__: case for case in (routing_and_sort, flatmm, batched, lists, rowwise)},
}

if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1:]:
        hash_kernels()  # so that the two tools share what they compile
        (CASES | {"overrun": overrun})[sys.argv[1]](torch.device("cuda", 0))
        torch.cuda.synchronize()
    else:
        with recording(H100) as launches:
            for case in CASES.values():
                case(torch.device("meta"))
        print(json.dumps(sorted({f"{each.kernel.__module__}.{each.kernel.__name__}" for each in launches})))
