"""Everything that the tests know of a plan's fields."""

import itertools
from dataclasses import replace

import pytest
import torch

from ck_moe.limits import find_fault
from ck_moe.plans import GemmPlan, GroupedPlan, OneKernelPlan, ProductPlan, VectorPlan
from ck_moe.sort import ONE_LAUNCH_SLOTS

SORT_EDGES = ONE_LAUNCH_SLOTS  # slot counts after which the sort changes kernel; past the last, it works in chunks
ROUTED_INSIDE = 4  # the one-kernel plans do the routing themselves up to this many tokens
ONE_KERNEL_TOKENS = 16
FP8_ARCHS = ("sm90", "interpreter")  # where activations can be quantized to fp8


def one_kernel(slice, tokens=ONE_KERNEL_TOKENS, **options):
    return OneKernelPlan(tokens=tokens, slice=slice, routed_tokens=ROUTED_INSIDE, **options)


def hopper_one_kernel(slice, **options):
    return one_kernel(slice, prefetch=4096, pipeline="hopper", **options)


def hopper_grouped(tile, rows, **options):
    gemm = GemmPlan(rows, 64, stages=4, warps=4, blocks=1, band=2, prefetch=4096, pipeline="hopper", **options)
    return GroupedPlan(tile, gemm, gemm)


ONE_KERNEL = one_kernel(64)
ONE_KERNEL_UNSLICED = one_kernel(128, tokens=64)
GROUPED = GroupedPlan(16, GemmPlan(rows=128), GemmPlan(rows=128, blocks=1, band=2))
GROUPED_WIDE = GroupedPlan(128, GemmPlan(rows=128, warps=8, blocks=1, band=4), GemmPlan(rows=128, warps=8))
HOPPER_ONE_KERNEL = hopper_one_kernel(64)
HOPPER_GROUPED = hopper_grouped(128, 256)
VECTOR = VectorPlan(ProductPlan(32, 256, 2), ProductPlan(16, 128, 2), routed=True)

# Each Hopper plan, a portable plan that rounds at the same points, and a token count that takes it through many tiles.
HOPPER_TWINS = {
    "grouped-128x256": (HOPPER_GROUPED, GROUPED_WIDE, 6001),
    "grouped-256x128": (hopper_grouped(256, 128), GROUPED_WIDE, 6001),
    "grouped-in-turn": (hopper_grouped(128, 128, in_turn=True), GROUPED_WIDE, 6001),
    "grouped-128x128": (hopper_grouped(128, 128), GROUPED_WIDE, 6001),
    "one-kernel-32": (hopper_one_kernel(32, up_depth=128, down_rows=256), ONE_KERNEL, ONE_KERNEL_TOKENS),
    "one-kernel-64": (HOPPER_ONE_KERNEL, ONE_KERNEL, ONE_KERNEL_TOKENS),
    "one-kernel-128": (hopper_one_kernel(128), ONE_KERNEL, ONE_KERNEL_TOKENS),
    "vector": (VECTOR, ONE_KERNEL, ONE_KERNEL_TOKENS),
}

_IS_HOPPER = torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
ON_HOPPER = [pytest.mark.gpu, pytest.mark.skipif(not _IS_HOPPER, reason="needs a Hopper GPU")]

GROUPED_PATHS = [
    pytest.param(GROUPED, id="grouped"),
    pytest.param(HOPPER_GROUPED, id="hopper-grouped", marks=ON_HOPPER),
]
PATHS = [
    pytest.param(ONE_KERNEL, id="one-kernel"),
    pytest.param(HOPPER_ONE_KERNEL, id="hopper-one-kernel", marks=ON_HOPPER),
    pytest.param(VECTOR, id="vector", marks=ON_HOPPER),
    *GROUPED_PATHS,
]


def paths(scheme):
    """The ways of running quantized experts. Which tiles can run depends on the scheme, so `fitted` finds them."""
    return ["one-kernel", "grouped", *(["quantizing"] if scheme.quantize_inputs else [])]


def _candidates(path, problem, pipeline):
    hopper, depths = pipeline == "hopper", (128, 64, 32)
    if path == "one-kernel":
        for slice, depth in itertools.product(depths[hopper:], depths):
            yield one_kernel(slice, up_depth=depth, down_rows=128, pipeline=pipeline)
    elif path == "grouped":
        rows = 128 if hopper else 256  # The interpreter pays for each block.
        for up_depth, down_depth in itertools.product(depths, repeat=2):
            up = GemmPlan(rows, up_depth, 2 + hopper, blocks=1, band=2, pipeline=pipeline, widths=1 + hopper)
            down = replace(up, rows=128, depth=down_depth, pieces=1 + (hopper and down_depth == 128))
            yield GroupedPlan(64 if hopper else 32, up, down)
    else:
        up, down = (GemmPlan(256, layout.panel, 2, 8, blocks=1, band=2) for layout in problem.packed_layouts)
        if hopper:
            up, down = (replace(gemm, stages=3, warps=4, pipeline=pipeline) for gemm in (up, down))
        yield GroupedPlan(128 if hopper else 32, up, down, quantize=True)
        if not hopper:  # for GPUs with little shared memory
            yield GroupedPlan(32, replace(up, stages=1), replace(down, stages=1), quantize=True)


def fitted(plan, problem, pipelines=("hopper", "portable")):
    """A plan that can run. One of `paths` takes the first of `pipelines` that the GPU and the layer allow."""
    if isinstance(plan, str):
        if plan == "quantizing" and problem.scheme.format == "fp8" and problem.device.arch not in FP8_ARCHS:
            pytest.skip("fp8 activations need a Hopper GPU")
        candidates = (each for pipeline in pipelines for each in _candidates(plan, problem, pipeline))
        return next(each for each in candidates if not find_fault(each, problem))
    if plan == VECTOR and problem.top_k == 1:  # One expert's step has work for one warp.
        return replace(plan, down=replace(plan.down, warps=1))
    # The Hopper one-kernel form needs a slice that divides the intermediate size.
    return replace(plan, slice=32) if plan == HOPPER_ONE_KERNEL and find_fault(plan, problem) else plan


def with_depth(plan, depth):
    if isinstance(plan, OneKernelPlan):
        return replace(plan, up_depth=depth, slice=depth)
    return replace(plan, up=replace(plan.up, depth=depth), down=replace(plan.down, depth=depth))


def quantizes(plan):
    return isinstance(plan, GroupedPlan) and plan.quantize


def pipelines(plan):
    if isinstance(plan, VectorPlan):
        return {"hopper"}
    return {plan.pipeline} if isinstance(plan, OneKernelPlan) else {plan.up.pipeline, plan.down.pipeline}


def inner_loops(plan):
    """The plan less the settings that leave its GEMMs' loops as they are."""
    if isinstance(plan, OneKernelPlan):
        return replace(plan, routed_tokens=0, prefetch=0)
    if isinstance(plan, VectorPlan):
        return replace(plan, routed=False)
    return replace(
        plan, **{name: replace(getattr(plan, name), band=1, prefetch=0, in_turn=False) for name in ("up", "down")}
    )


def ample_workspace_bytes(plan, slots, hidden, intermediate):
    """More than a forced plan can need; `workspace_bytes` speaks only for the plans that the library picks."""
    if isinstance(plan, OneKernelPlan):
        return slots * 4 * -(-intermediate // plan.slice) * (hidden + 64) + 2**16
    return slots * (4 * (hidden + intermediate) + 256) + 2**16
