"""The problem that a layer poses, and the plans that say how to run it: path, tile sizes and their limits."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ck_moe.constants import CompileTime
from ck_moe.launch import Device
from ck_moe.layout import PANEL, ROW_GROUP, round_up
from ck_moe.packed import WHOLE, PackedLayout
from ck_moe.quantized import Scheme

_BOOKKEEPING = 2048  # bytes of shared memory for barriers and alignment
_TRANSPOSING = 8192  # and at most this many to turn results from weight rows to token rows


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
    scheme: Scheme | None = None
    smoothed: bool = False

    @property
    def weight_bits(self) -> int:
        return 8 * self.dtype.itemsize if self.scheme is None else self.scheme.bits

    @property
    def packed_layouts(self) -> tuple[PackedLayout, PackedLayout]:
        assert self.scheme is not None
        return self.scheme.layouts(self.hidden, self.intermediate, self.gated)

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
    feeders: bool = False  # whether warps of their own request the weights; "hopper" only
    keep: bool = False  # whether to ask L2 to keep the partial outputs

    def shared_memory(self, problem: Problem) -> int:
        if problem.scheme is not None and self.pipeline == "hopper":
            (up_layout, down_layout), rows = problem.packed_layouts, self.slice * (1 + problem.gated)
            up = self.up_stages * (_block_bytes(up_layout, rows, self.up_depth) + 2 * self.tokens * self.up_depth)
            down = self.down_stages * _block_bytes(down_layout, self.down_rows, self.slice)
            return up + down + self.tokens * (2 * self.slice + 4 * max(rows, 16 * self.warps)) + _BOOKKEEPING
        up = self.up_stages * self.up_depth * (self.slice * (1 + problem.gated) + self.tokens)
        down = self.down_stages * self.down_rows * self.slice + self.tokens * self.slice
        if self.pipeline == "hopper":  # both rings at once, and room to lay out the first product anew
            return 2 * (up + down) + 4 * self.tokens * self.slice * (1 + problem.gated)
        return problem.dtype.itemsize * max(up, down + 2 * self.tokens * self.down_rows)

    def faults(self, problem: Problem) -> Iterator[str]:
        decodes = problem.scheme is not None and self.pipeline == "hopper"
        yield from _odd_sizes(self, tokens=(8 if decodes else 16, 64))
        yield from _odd_sizes(self, slice=(16, 256), up_depth=(16, 512), down_rows=(16, 512))
        yield from _odd_settings(self, problem, self.up_stages, self.down_stages)
        if self.routed_tokens != 0:
            yield from _odd_sizes(self, routed_tokens=(1, self.tokens))
        rows = self.slice * (1 + problem.gated)
        if decodes:
            yield from _decoding_faults(problem)
            if self.slice < 32 or rows > 256 or self.down_rows < 16 * self.warps or self.warps < 4:
                yield "the hopper pipeline needs a slice of 32 to 256 stored rows, 4 warps, and 16 down_rows a warp"
            if self.up_depth < max(64, 32 * 16 * self.warps // rows):
                yield "the hopper pipeline needs an up_depth of 64, and 16 x 32 weights of it for each warp"
        elif problem.scheme is not None:
            for layout, depth in zip(problem.packed_layouts, (self.up_depth, self.slice), strict=True):
                yield from _depth_faults(layout, depth)
        elif self.pipeline == "hopper":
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
    widths: int = 1  # token widths, halving from the tile's, where "hopper" decodes weights; short tiles take less

    def faults(self, problem: Problem, tile: int) -> Iterator[str]:
        yield from _odd_sizes(self, rows=(32, 256), depth=(16, 256), band=(1, 64))
        yield from _odd_settings(self, problem, self.stages)
        if self.pipeline == "hopper" and problem.scheme is None:
            if (self.depth, self.warps) != (PANEL, 4) or self.stages < 2 or self.rows < 64 or problem.hidden % 8:
                yield "the hopper pipeline needs depth 64, 4 warps, 2 stages, 64 rows and a hidden size divisible by 8"
            if tile < 128 or tile * self.rows > 128 * 256:
                yield "the hopper pipeline needs a tile of 128, or of 256 with at most 128 rows"

    def decoding_faults(self, problem: Problem, layout: PackedLayout, tile: int) -> Iterator[str]:
        """With quantized weights and 16-bit activations."""
        yield from _depth_faults(layout, self.depth)
        if self.pipeline == "hopper":
            yield from _decoding_faults(problem)
            if self.warps != 4 or self.rows < 128 or self.depth < 64 or self.stages < 2 or not 1 <= self.blocks <= 3:
                yield "the hopper pipeline needs 4 warps, 128 rows, depth 64, 2 stages and 1 to 3 blocks"
            if self.widths < 1 or tile >> self.widths < 4:
                yield "widths must be 1 or more, and leave 8 tokens in the narrowest"

    def quantizing_faults(self, problem: Problem, layout: PackedLayout, tile: int) -> Iterator[str]:
        """With quantized activations too."""
        if not 32 <= self.depth <= layout.panel:
            yield f"depth must be from 32 to {layout.panel}, the columns that share a token's scale"
        if self.pipeline == "hopper":
            if (self.depth, self.warps, tile) != (layout.panel, 4, 128) or self.rows < 128 or self.stages < 2:
                yield f"the hopper pipeline needs depth {layout.panel}, 4 warps, a tile of 128, 128 rows and 2 stages"
            if problem.hidden % ROW_GROUP:
                yield f"the hopper pipeline needs a hidden size divisible by {ROW_GROUP}"
            if layout.block_rows == 1 and layout.group != WHOLE:
                yield "the hopper pipeline needs scales that cover whole rows or blocks of rows"


@dataclass(frozen=True)
class GroupedPlan:
    tile: int = 16  # tokens
    up: GemmPlan = GemmPlan()
    down: GemmPlan = GemmPlan()
    quantize: bool = False  # the activations, to the weights' 8-bit format
    keep: bool = False  # whether to ask L2 to keep the experts' outputs

    def shared_memory(self, problem: Problem) -> int:
        gemms = self.up, self.down
        if problem.scheme is None:
            return problem.dtype.itemsize * max(g.stages * g.depth * (g.rows + self.tile) for g in gemms)
        return max(map(self._quantized_memory, gemms, problem.packed_layouts))

    def _quantized_memory(self, gemm: GemmPlan, layout: PackedLayout) -> int:
        tokens = self.tile * (gemm.depth + 4 if self.quantize else 2 * gemm.depth)
        stages = gemm.stages * (_block_bytes(layout, gemm.rows, gemm.depth) + tokens)
        return stages + _BOOKKEEPING + (0 if self.quantize else _TRANSPOSING)

    def faults(self, problem: Problem) -> Iterator[str]:
        yield from _odd_sizes(self, tile=(16, 256))
        for gemm in (self.up, self.down):
            yield from gemm.faults(problem, self.tile)
        if self.quantize:
            yield from self._quantize_faults(problem)
        if problem.scheme is not None:
            for gemm, layout in zip((self.up, self.down), problem.packed_layouts, strict=True):
                yield from (gemm.quantizing_faults if self.quantize else gemm.decoding_faults)(
                    problem, layout, self.tile
                )

    def _quantize_faults(self, problem: Problem) -> Iterator[str]:
        if problem.scheme is None or not problem.scheme.quantize_inputs:
            yield "quantize needs a scheme with quantize_inputs"
        elif problem.scheme.format == "fp8" and problem.device.arch not in ("sm90", "interpreter"):
            yield "quantize needs a Hopper GPU for fp8"
        elif self.up.rows < (rows := problem.packed_layouts[1].panel * (1 + problem.gated)):
            yield f"quantize needs {rows} rows in the up GEMM, to see all outputs that share a scale"


Plan = OneKernelPlan | GroupedPlan


@functools.lru_cache(maxsize=4096)
def find_fault(plan: Plan, problem: Problem) -> str | None:
    """Why this plan cannot run this problem, if it cannot."""
    fault = next(plan.faults(problem), None)
    if fault is None and plan.shared_memory(problem) > problem.device.shared_memory:
        return f"it needs {plan.shared_memory(problem)} bytes of shared memory, of {problem.device.shared_memory}"
    return fault


def _block_bytes(layout: PackedLayout, rows: int, depth: int) -> int:
    scales = max(1, depth // layout.group) * rows // layout.scale_rows * layout.scales_dtype.itemsize
    return rows * depth * layout.bits // 8 + max(256, scales)


def _depth_faults(layout: PackedLayout, depth: int) -> Iterator[str]:
    if depth < 32:
        yield "quantized weights need steps of 32 columns or more"
    if layout.bits == 8 and depth > layout.group:
        yield f"a step of {depth} columns would span several scales, which cover {layout.group} each"


def _decoding_faults(problem: Problem) -> Iterator[str]:
    if problem.hidden % ROW_GROUP:
        yield f"the hopper pipeline needs a hidden size divisible by {ROW_GROUP}"
    if problem.smoothed:
        yield "the hopper pipeline applies smoothing only with quantize"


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
        yield "the hopper pipeline needs a Hopper GPU and 16-bit activations"
