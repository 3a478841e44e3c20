"""The problem that a layer poses, and the tile sizes that say how to run it."""

from dataclasses import dataclass

import torch

from ck_moe.constants import CompileTime
from ck_moe.launch import Device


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


@dataclass(frozen=True)
class OneKernelPlan(CompileTime):
    tokens: int = 16  # the token tile, and so the most tokens that the plan takes
    slice: int = 32  # intermediate columns for each block
    up_depth: int = 64  # hidden columns in each step of the first GEMM
    down_rows: int = 64  # hidden rows in each step of the second
    stages: int = 3
    warps: int = 4
    prefetch: int = 0  # weights that a block requests into L2 ahead of each GEMM
    routed_tokens: int = 0  # up to this many tokens, every block does the routing itself
    down_stages: int = 3
    pipeline: str = "portable"


@dataclass(frozen=True)
class GemmPlan(CompileTime):
    rows: int = 64  # weight rows for each block, gate and up together
    depth: int = 64
    stages: int = 3
    warps: int = 4
    blocks: int = 0  # persistent blocks for each multiprocessor; 0 starts a block for each piece of work
    band: int = 1  # token tiles that are walked together
    prefetch: int = 0  # weights that a block requests into L2 before its inputs are ready
    lab: int = 0
    wide: int = 32
    pipeline: str = "portable"  # or "hopper": warp-specialised, with depth 64, 4 warps and a tile of 128 or 256


@dataclass(frozen=True)
class GroupedPlan:
    tile: int = 16  # tokens
    up: GemmPlan = GemmPlan()
    down: GemmPlan = GemmPlan()


Plan = OneKernelPlan | GroupedPlan
