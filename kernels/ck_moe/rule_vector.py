"""The rule of thumb's plan for a single token, in any format. The sizes come from timings on Hopper GPUs."""

import triton

from ck_moe.expected_load import Load
from ck_moe.plans import Problem, ProductPlan, VectorPlan


def suits_vectors(problem: Problem, load: Load) -> bool:
    """Whether the one-kernel form would leave many multiprocessors idle.

    On a rank that holds few of a token's experts, most warps of the down product would idle instead.
    """
    return problem.experts == problem.global_experts and load.slices(32) < 0.7 * problem.device.processors


def vector_plan(problem: Problem) -> VectorPlan:
    """Few warps a block, as each repeats the routing."""
    hidden, inner = (max(128, triton.next_power_of_2(size)) for size in (problem.hidden, problem.intermediate))
    ranks = triton.next_power_of_2(problem.top_k)
    blocks = problem.top_k * problem.intermediate * (1 + problem.gated) // 16
    warps = min(hidden // 128, 4 if blocks <= 2.5 * problem.device.processors else 2)
    up = ProductPlan(16, min(hidden, warps * (512 if problem.weight_bits == 4 else 256)), warps)
    depth = max(128, min(inner, 2048 // ranks))
    down = ProductPlan(16, depth, min(ranks * depth // 128, 4 if ranks * inner <= 2048 else 8))
    return VectorPlan(up, down, routed=True)
