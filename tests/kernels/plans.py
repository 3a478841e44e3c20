"""Everything that the tests know of a plan's fields."""

import pytest
import torch

from ck_moe.plans import GemmPlan, GroupedPlan, OneKernelPlan

ROUTED_INSIDE = 4  # ONE_KERNEL does the routing itself up to this many tokens
ONE_KERNEL_TOKENS = 16

ONE_KERNEL = OneKernelPlan(tokens=ONE_KERNEL_TOKENS, slice=64, routed_tokens=ROUTED_INSIDE, prefetch=4096)
ONE_KERNEL_UNSLICED = OneKernelPlan(tokens=64, slice=128)
GROUPED = GroupedPlan(16, GemmPlan(rows=128, prefetch=4096), GemmPlan(rows=128, band=2))
GROUPED_WIDE = GroupedPlan(128, GemmPlan(rows=128, warps=8, band=4), GemmPlan(rows=128, warps=8))


def hopper(tile, rows):
    gemm = GemmPlan(rows=rows, depth=64, stages=4, warps=4, blocks=1, band=2, pipeline="hopper")
    return GroupedPlan(tile, gemm, gemm)


HOPPER = hopper(128, 256)
HOPPER_PLANS = {"128x256": HOPPER, "256x128": hopper(256, 128), "128x128": hopper(128, 128)}

_IS_HOPPER = torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
needs_hopper = pytest.mark.skipif(not _IS_HOPPER, reason="needs a Hopper GPU")

GROUPED_PATHS = [
    pytest.param(GROUPED, id="grouped"),
    pytest.param(HOPPER, id="hopper", marks=[pytest.mark.gpu, needs_hopper]),
]
PATHS = [pytest.param(ONE_KERNEL, id="one-kernel"), *GROUPED_PATHS]


def ample_workspace_bytes(plan, slots, hidden, intermediate):
    """More than a forced plan can need; `workspace_bytes` speaks only for the plans that the library picks."""
    slices = -(-intermediate // plan.slice) if isinstance(plan, OneKernelPlan) else 1
    return slots * (4 * slices * hidden + 4 * intermediate + 256) + 2**16
