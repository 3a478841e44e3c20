"""The problem that a layer poses, and the plans that say how to run it: path, tile sizes and their limits."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ck_moe.constants import CompileTime
from ck_moe.launch import Device
from ck_moe.layout import PANEL, ROW_GROUP, round_up


@dataclass(frozen=True)
class Problem:
    """Everything but the token count that the choice of a plan depends on."""

    experts: int  # on this rank
    top_k: int
    hidden: int
    intermediate: int
    gated: bool
    dtype: torch.dtype
    global_experts: int
    device: Device

    @property
    def suits_hopper(self) -> bool:
        return self.device.is_hopper and self.dtype.itemsize == 2


@dataclass(frozen=True)
class OneKernelPlan(CompileTime):
    tokens: int = 16  # the token tile, and so the most tokens that the plan takes
    slice: int = 32  # intermediate columns for each block
    up_depth: int = 64  # hidden columns in each step of the first GEMM
    up_stages: int = 3
    down_rows: int = 64  # hidden rows in each step of the second
    down_stages: int = 3
    warps: int = 4
    routed_tokens: int = 0  # up to this many tokens, every block does the routing itself
    prefetch: int = 0  # weights that a block requests into L2 before the routing is known; "hopper" only
    pipeline: str = "portable"  # plain Triton, or "hopper": Gluon with TMA

    def shared_memory(self, problem: Problem) -> int:
        up = self.up_stages * self.up_depth * (self.slice * (1 + problem.gated) + self.tokens)
        down = self.down_stages * self.down_rows * self.slice + self.tokens * self.slice
        if self.pipeline == "hopper":  # both rings at once, and room to lay out the first product anew
            return 2 * (up + down) + 4 * self.tokens * self.slice * (1 + problem.gated)
        return problem.dtype.itemsize * max(up, down + 2 * self.tokens * self.down_rows)

    def faults(self, problem: Problem) -> Iterator[str]:
        yield from _odd_sizes(self, tokens=(16, 64), slice=(16, 256), up_depth=(16, 512), down_rows=(16, 512))
        yield from _odd_settings(self, problem, self.up_stages, self.down_stages)
        if self.routed_tokens != 0:
            yield from _odd_sizes(self, routed_tokens=(1, self.tokens))
        if self.pipeline == "hopper":
            rows = self.slice * (1 + problem.gated)
            if not all(16 * self.warps <= size <= 256 for size in (rows, self.down_rows)) or self.warps < 4:
                yield "the hopper pipeline needs 4 warps or more, and 16 rows a warp but at most 256 in each GEMM"
            if self.slice < ROW_GROUP or round_up(problem.intermediate, ROW_GROUP) % self.slice:
                yield f"the hopper pipeline needs a slice of {ROW_GROUP} or more that divides the intermediate size"
            if problem.hidden % ROW_GROUP or self.up_depth < PANEL:
                yield f"the hopper pipeline needs a hidden size divisible by {ROW_GROUP} and up_depth {PANEL} or more"
            if problem.hidden % PANEL == 0 and problem.hidden % self.up_depth:
                yield "the hopper pipeline needs an up_depth that divides the hidden size"


@dataclass(frozen=True)
class GemmPlan(CompileTime):
    rows: int = 64  # weight rows for each block, gate and up together
    depth: int = 64
    stages: int = 3
    warps: int = 4
    blocks: int = 0  # persistent blocks for each multiprocessor; 0 starts a block for each piece of work
    band: int = 1  # token tiles that are walked together
    prefetch: int = 0  # weights that a block requests into L2 before its inputs are ready; "hopper" only
    pipeline: str = "portable"  # plain Triton, or "hopper": warp-specialised Gluon with TMA

    def faults(self, problem: Problem, tile: int) -> Iterator[str]:
        yield from _odd_sizes(self, rows=(32, 256), depth=(16, 256), band=(1, 64))
        yield from _odd_settings(self, problem, self.stages)
        if self.pipeline == "hopper":
            if (self.depth, self.warps) != (PANEL, 4) or self.stages < 2 or self.rows < 64 or problem.hidden % 8:
                yield "the hopper pipeline needs depth 64, 4 warps, 2 stages, 64 rows and a hidden size divisible by 8"
            if tile < 128 or tile * self.rows > 128 * 256:
                yield "the hopper pipeline needs a tile of 128, or of 256 with at most 128 rows"


@dataclass(frozen=True)
class GroupedPlan:
    tile: int = 16  # tokens
    up: GemmPlan = GemmPlan()
    down: GemmPlan = GemmPlan()

    def shared_memory(self, problem: Problem) -> int:
        return problem.dtype.itemsize * max(g.stages * g.depth * (g.rows + self.tile) for g in (self.up, self.down))

    def faults(self, problem: Problem) -> Iterator[str]:
        yield from _odd_sizes(self, tile=(16, 256))
        for gemm in (self.up, self.down):
            yield from gemm.faults(problem, self.tile)


Plan = OneKernelPlan | GroupedPlan


@functools.lru_cache(maxsize=4096)
def find_fault(plan: Plan, problem: Problem) -> str | None:
    """Why this plan cannot run this problem, if it cannot."""
    fault = next(plan.faults(problem), None)
    if fault is None and plan.shared_memory(problem) > problem.device.shared_memory:
        return f"it needs {plan.shared_memory(problem)} bytes of shared memory, of {problem.device.shared_memory}"
    return fault


def _odd_sizes(plan: object, **ranges: tuple[int, int]) -> Iterator[str]:
    for name, (low, high) in ranges.items():
        size = getattr(plan, name)
        if not low <= size <= high or size & (size - 1):
            yield f"{name} must be a power of two from {low} to {high}, not {size}"


def _odd_settings(plan: OneKernelPlan | GemmPlan, problem: Problem, *stages: int) -> Iterator[str]:
    yield from _odd_sizes(plan, warps=(1, 16))
    if min(stages) < 1 or min(value for value in vars(plan).values() if isinstance(value, int)) < 0:
        yield "stages must be positive, and no setting negative"
    if plan.pipeline not in ("portable", "hopper"):
        yield f"unknown pipeline {plan.pipeline!r}"
    if plan.pipeline == "hopper" and not problem.suits_hopper:
        yield "the hopper pipeline needs a Hopper GPU and 16-bit weights"
