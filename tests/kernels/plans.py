"""Everything that the tests know of a plan's fields."""

from dataclasses import replace

import pytest
import torch

from ck_moe.plans import GemmPlan, GroupedPlan, OneKernelPlan, find_fault
from ck_moe.sort import ONE_LAUNCH_SLOTS

SORT_EDGES = ONE_LAUNCH_SLOTS  # slot counts after which the sort changes kernel; past the last, it works in chunks
ROUTED_INSIDE = 4  # the one-kernel plans do the routing themselves up to this many tokens
ONE_KERNEL_TOKENS = 16


def one_kernel(slice, tokens=ONE_KERNEL_TOKENS, **options):
    return OneKernelPlan(tokens=tokens, slice=slice, routed_tokens=ROUTED_INSIDE, **options)


def hopper_one_kernel(slice, **options):
    return one_kernel(slice, prefetch=4096, pipeline="hopper", **options)


def hopper_grouped(tile, rows):
    gemm = GemmPlan(rows=rows, depth=64, stages=4, warps=4, blocks=1, band=2, prefetch=4096, pipeline="hopper")
    return GroupedPlan(tile, gemm, gemm)


ONE_KERNEL = one_kernel(64)
ONE_KERNEL_UNSLICED = one_kernel(128, tokens=64)
GROUPED = GroupedPlan(16, GemmPlan(rows=128), GemmPlan(rows=128, blocks=1, band=2))
GROUPED_WIDE = GroupedPlan(128, GemmPlan(rows=128, warps=8, blocks=1, band=4), GemmPlan(rows=128, warps=8))
HOPPER_ONE_KERNEL = hopper_one_kernel(64)
HOPPER_GROUPED = hopper_grouped(128, 256)

# Each Hopper plan, a portable plan that rounds at the same points, and a token count that takes it through many tiles.
HOPPER_TWINS = {
    "grouped-128x256": (HOPPER_GROUPED, GROUPED_WIDE, 6001),
    "grouped-256x128": (hopper_grouped(256, 128), GROUPED_WIDE, 6001),
    "grouped-128x128": (hopper_grouped(128, 128), GROUPED_WIDE, 6001),
    "one-kernel-32": (hopper_one_kernel(32, up_depth=128, down_rows=256), ONE_KERNEL, ONE_KERNEL_TOKENS),
    "one-kernel-64": (HOPPER_ONE_KERNEL, ONE_KERNEL, ONE_KERNEL_TOKENS),
    "one-kernel-128": (hopper_one_kernel(128), ONE_KERNEL, ONE_KERNEL_TOKENS),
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
    *GROUPED_PATHS,
]


def fitted(plan, problem):
    """The Hopper one-kernel form needs a slice that divides the intermediate size."""
    return replace(plan, slice=32) if plan == HOPPER_ONE_KERNEL and find_fault(plan, problem) else plan


def ample_workspace_bytes(plan, slots, hidden, intermediate):
    """More than a forced plan can need; `workspace_bytes` speaks only for the plans that the library picks."""
    if isinstance(plan, OneKernelPlan):
        return slots * 4 * -(-intermediate // plan.slice) * (hidden + 64) + 2**16
    return slots * (4 * (hidden + intermediate) + 256) + 2**16
