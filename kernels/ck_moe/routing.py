"""Router logits to expert ids and weights: scores, selection bias, groups, top-k, renormalising and scale."""

import functools
import math
from dataclasses import dataclass

import torch
import triton

from ck_moe.constants import CompileTime
from ck_moe.launch import FLOATS, INTERPRETED, dense, dense_or_none, launch
from ck_moe.routing_kernel import route_kernel

MAX_EXPERTS = 1024
MAX_TOP_K = 32
FEW_ROWS = 1024  # past this, starting a block for each row takes longer than routing it
SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")


@dataclass(frozen=True)
class RoutingRule(CompileTime):
    """The compile-time part of a Routing. The `_block` sizes are powers of two."""

    experts: int
    top_k: int
    scoring: str
    renormalize: bool
    groups: int
    top_groups: int
    scale: float
    experts_block: int
    top_k_block: int
    groups_block: int
    group_size_block: int


@functools.cache
def _rule(
    experts: int, top_k: int, scoring: str, renormalize: bool, groups: int, top_groups: int, scale: float
) -> RoutingRule:
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"routing takes 1 to {MAX_EXPERTS} experts, not {experts}")
    if not 1 <= top_k <= min(MAX_TOP_K, experts):
        raise ValueError(f"top_k must be from 1 to {MAX_TOP_K} and at most the {experts} experts, not {top_k}")
    if scoring not in SCORINGS:
        raise ValueError(f"unknown scoring {scoring!r}; choose from {', '.join(SCORINGS)}")
    if groups < 1 or experts % groups:
        raise ValueError(f"num_groups={groups} does not divide the {experts} experts")
    if not 1 <= top_groups <= groups:
        raise ValueError(f"top_groups must be from 1 to num_groups={groups}, not {top_groups}")
    if top_groups * (experts // groups) < top_k:
        raise ValueError(f"top_groups={top_groups} groups of {experts // groups} hold fewer than top_k={top_k} experts")
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")
    if top_groups == groups:
        groups = top_groups = 1
    groups_block = triton.next_power_of_2(groups)
    size_block = max(triton.next_power_of_2(experts // groups), 32 // groups_block)  # a row fills a warp
    blocks = groups_block * size_block, triton.next_power_of_2(top_k), groups_block, size_block
    return RoutingRule(experts, top_k, scoring, bool(renormalize), groups, top_groups, float(scale), *blocks)


@dataclass(frozen=True, eq=False)
class Routing:
    """How a layer picks experts. `bias` [E] moves the selection only; ties go to the lowest id."""

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    bias: torch.Tensor | None = None
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0

    def check(self, num_experts: int) -> RoutingRule:
        """Raise ValueError with the reason if this routing cannot run over `num_experts`."""
        rule = _rule(
            num_experts, self.top_k, self.scoring, self.renormalize, self.num_groups, self.top_groups, self.scale
        )
        if self.bias is not None and (self.bias.shape != (num_experts,) or not self.bias.is_floating_point()):
            raise ValueError(f"bias must be {num_experts} floats, not {self.bias.dtype} {list(self.bias.shape)}")
        return rule

    def bind(self, logits: torch.Tensor, padding: torch.Tensor | None) -> "RoutingCall":
        if logits.ndim != 2 or logits.dtype not in FLOATS:
            found = f"{logits.dtype} {list(logits.shape)}"
            raise ValueError(f"logits must be [tokens, experts] in bfloat16, float16 or float32, not {found}")
        rule = self.check(logits.shape[1])
        if padding is not None and (padding.shape != logits.shape[:1] or padding.dtype != torch.bool):
            raise ValueError(f"padding must be {len(logits)} bools, not {padding.dtype} {list(padding.shape)}")
        for name, tensor in (("bias", self.bias), ("padding", padding)):
            if tensor is not None and tensor.device != logits.device:
                raise ValueError(f"{name} is on {tensor.device}, but logits are on {logits.device}")
        return RoutingCall(dense(logits), dense_or_none(self.bias), dense_or_none(padding), rule)

    def __call__(self, logits: torch.Tensor, padding: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        call = self.bind(logits, padding)
        weights = logits.new_empty(len(logits), self.top_k, dtype=torch.float32)
        ids = torch.empty_like(weights, dtype=torch.int32)
        call.run(weights, ids)
        return weights, ids


@dataclass(frozen=True)
class RoutingCall:
    """Checked inputs, to be routed by their own kernel or inside the expert kernel."""

    logits: torch.Tensor
    bias: torch.Tensor | None
    padding: torch.Tensor | None
    rule: RoutingRule

    def run(self, weights: torch.Tensor, ids: torch.Tensor) -> None:
        tokens = len(self.logits)
        # A row is kept to one warp, where it needs no barrier. Triton spreads a row of over 256 across its warps.
        if INTERPRETED:  # it pays by the block
            rows, warps = 64, 1
        elif tokens <= FEW_ROWS:
            rows, warps = 1, 1
        else:
            rows, warps = (8, 8) if self.rule.experts_block <= 256 else (2, 1)
        if tokens:
            arguments = self.logits, self.bias, self.padding, weights, ids, tokens, self.rule, rows
            launch(route_kernel, (triton.cdiv(tokens, rows),), self.logits.device, *arguments, num_warps=warps)


def route(
    logits: torch.Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: torch.Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    padding: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """fp32 weights and int32 ids, [T, top_k], best first. Rows marked in `padding` get weight 0 and id -1."""
    return Routing(top_k, scoring, renormalize, bias, num_groups, top_groups, scale)(logits, padding)
