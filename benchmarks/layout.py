"""Time the weight layout's panel width on both expert paths, with bf16, 12-bit and int4 tiles. Needs a Hopper GPU.

    python benchmarks/layout.py

Each format plugs into the portable kernels through its `load_tile`. A cell is the best of a few plans, checked
against the float64 reference, on the qwen3-30b shape.
"""

import dataclasses
import functools
import itertools
import multiprocessing

import torch
from layout_formats import FORMATS

import ck_moe
from ck_moe import reference
from ck_moe.plans import GemmPlan, GroupedPlan, OneKernelPlan, Plan
from vllm_ck_moe.bench.shapes import NAMED_SHAPES
from vllm_ck_moe.bench.timing import CapturedCalls, gpu_lock, median_us
from vllm_ck_moe.bench.workload import PlainLayer, Workload, cold_copies

SHAPE = NAMED_SHAPES["qwen3-30b"]
PANELS = (64, 256, SHAPE.hidden)  # the last keeps rows whole
ONE_KERNEL = [OneKernelPlan(slice=64, up_depth=depth, down_rows=2 * depth, routed_tokens=4) for depth in (64, 128)]
PLANS: dict[int, list[Plan]] = {
    1: [*ONE_KERNEL],
    4: [*ONE_KERNEL],
    256: [GroupedPlan(32, gemm, gemm) for gemm in (GemmPlan(64, 128), GemmPlan(128, 64))],
    4096: [GroupedPlan(128, gemm, gemm) for gemm in (GemmPlan(256, 64, stages=4, warps=8), GemmPlan(128, 64))],
}


def measure(name: str, panel: int) -> str:
    torch.manual_seed(0)
    layout = FORMATS[name]
    up, down = (
        layout(SHAPE.intermediate, SHAPE.hidden, True, panel),
        layout(SHAPE.hidden, SHAPE.intermediate, False, panel),
    )

    class Experts(ck_moe.Experts):
        up_layout, down_layout = up, down

    with gpu_lock(exclusive=False):
        plain = PlainLayer.random(SHAPE, torch.bfloat16, "cuda")
        plain = dataclasses.replace(plain, w13=layout.representable(plain.w13), w2=layout.representable(plain.w2))
        w13, w2 = (torch.stack([each.shuffle(w) for w in stack]) for each, stack in ((up, plain.w13), (down, plain.w2)))
        copies = [
            Experts(w13.clone(), w2.clone(), SHAPE.hidden, SHAPE.intermediate, ck_moe.Activation())
            for _ in range(cold_copies(SHAPE, layout.bits / 8))
        ]

        def layer(experts: Experts, plan: Plan, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            return ck_moe.fused_moe(x, experts, logits, plain.routing, plan=plan)

        cells = []
        for tokens, plans in PLANS.items():
            workload = Workload.random(plain, tokens)
            cells.append(
                [CapturedCalls([functools.partial(layer, e, plan) for e in copies], workload) for plan in plans]
            )
    if not all(graph.error.within(reference.PROMISED_ERROR) for graph in itertools.chain(*cells)):
        return f"| {name} | {panel} | wrong results |"
    with gpu_lock(exclusive=True):
        return f"| {name} | {panel} | " + " | ".join(f"{min(median_us(graphs)):.1f}" for graphs in cells) + " |"


if __name__ == "__main__":
    cases = list(itertools.product(FORMATS, PANELS))
    print("| Tiles | Panel | " + " | ".join(f"{tokens} tokens, us" for tokens in PLANS) + " |")
    with multiprocessing.get_context("fork").Pool(len(cases)) as pool:
        print(*pool.starmap(measure, cases, chunksize=1), sep="\n")
