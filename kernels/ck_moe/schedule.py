"""Which plan serves which token count."""

import functools

from ck_moe.plans import GemmPlan, GroupedPlan, OneKernelPlan, Plan, Problem
from ck_moe.routing import FEW_ROWS
from ck_moe.sort import ONE_LAUNCH_SLOTS


@functools.cache
def schedule(problem: Problem) -> tuple[tuple[int, Plan], ...]:
    """Pairs of (most tokens, plan), ascending. The last plan also takes all larger counts."""
    big = GemmPlan(rows=128)
    return ((4, OneKernelPlan(slice=128, routed_tokens=4)), (16, OneKernelPlan(slice=128)), (17, GroupedPlan(64, big, big)))


def choose_plan(problem: Problem, tokens: int) -> Plan:
    rows = schedule(problem)
    return next((plan for most, plan in rows if tokens <= most), rows[-1][1])


def plan_source(problem: Problem) -> str:
    return "rule of thumb"


def warmup_token_counts(problem: Problem, max_tokens: int) -> list[int]:
    """The last token count of each stretch that runs the same kernels, up to `max_tokens`."""
    edges = {most for most, _ in schedule(problem)[:-1]} | {FEW_ROWS, *(slots // problem.top_k for slots in ONE_LAUNCH_SLOTS)}
    return sorted({min(edge, max_tokens) for edge in edges | {max_tokens}})
