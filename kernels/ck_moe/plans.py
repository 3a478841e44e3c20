"""The problem that a layer poses, and the plans that say how to run it: the path and its tile sizes."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from ck_moe.constants import CompileTime
from ck_moe.launch import Device
from ck_moe.packed import PackedLayout
from ck_moe.quantized import Scheme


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


@dataclass(frozen=True)
class GemmPlan(CompileTime):
    rows: int = 64  # weight rows for each block, gate and up together
    depth: int = 64
    stages: int = 3
    warps: int = 4
    blocks: int = 0  # persistent blocks for each multiprocessor; 0 starts a block for each piece of work
    band: int = 1  # token tiles that are walked together
    prefetch: int = 0  # weights that a block requests into L2 before its inputs are ready; "hopper" only
    pipeline: str = "portable"  # plain Triton, or "hopper": warp-specialised Gluon with TMA; a flatmm also has "thin"
    widths: int = 1  # token widths, halving from the tile's, where "hopper" decodes weights; short tiles take less
    in_turn: bool = False  # whether "hopper" blocks take work in turn, which saves the wait for a claim
    pieces: int = 1  # of a step, where "hopper" decodes weights: each is decoded under the MMA of the one before


@dataclass(frozen=True)
class GroupedPlan:
    tile: int = 16  # tokens
    up: GemmPlan = GemmPlan()
    down: GemmPlan = GemmPlan()
    quantize: bool = False  # the activations, to the weights' 8-bit format
    keep: bool = False  # whether to ask L2 to keep the experts' outputs


@dataclass(frozen=True)
class ProductPlan(CompileTime):
    rows: int = 16  # weight rows for each block, gate and up together
    depth: int = 512  # columns in each step; in the down product, of each of the token's experts
    warps: int = 4


@dataclass(frozen=True)
class VectorPlan:
    up: ProductPlan = ProductPlan()
    down: ProductPlan = ProductPlan()
    routed: bool = False  # whether every block does its token's routing itself

    tokens: ClassVar[int] = 64  # the most that it takes


Plan = OneKernelPlan | GroupedPlan | VectorPlan


def routes_inside(plan: Plan, tokens: int) -> bool:
    """Whether the routing needs no launch of its own."""
    if isinstance(plan, OneKernelPlan):
        return tokens <= plan.routed_tokens
    return isinstance(plan, VectorPlan) and plan.routed
