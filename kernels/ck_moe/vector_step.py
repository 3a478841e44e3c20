"""How one step of a matrix-vector product is cut up among a block's threads."""

from dataclasses import dataclass

import triton

from ck_moe.constants import CompileTime
from ck_moe.packed import PackedLayout
from ck_moe.plans import Problem, ProductPlan, VectorPlan
from ck_moe.weights import Layout, layouts

_WIDEST_CHUNK = 128


@dataclass(frozen=True)
class Step(CompileTime):
    """A tile [chunks, rows, width]. A chunk is a stretch of one expert's depth, and belongs to one warp."""

    rows: int
    depth: int  # of each expert
    warps: int
    ranks: int  # the experts that are summed; neighbouring chunks have different ones
    chunks: int
    width: int
    group: int  # a chunk's columns under one scale
    each: int  # columns in one stored element
    run: int  # elements that a thread loads at once
    registers: int  # that hold a thread's weights

    @classmethod
    def both(cls, plan: VectorPlan, problem: Problem) -> tuple["Step", "Step"]:
        up, down = layouts(problem.hidden, problem.intermediate, problem.gated, problem.scheme)
        return cls._of(plan.up, up, 1), cls._of(plan.down, down, triton.next_power_of_2(problem.top_k))

    @classmethod
    def _of(cls, plan: ProductPlan, layout: Layout, ranks: int) -> "Step":
        bits, width, group, each, run = 16, _WIDEST_CHUNK, _WIDEST_CHUNK, 1, 8
        if isinstance(layout, PackedLayout):
            bits, group, each = layout.bits, min(group, layout.group), 32 // layout.plane_bits
            width = group if bits == 8 else width  # The scale multiplies the chunk's product.
            run = 1 if layout.in_strips else min(4, width // each // 4)
        columns = ranks * plan.depth
        registers = plan.rows * columns * bits // (32 * 32 * plan.warps)
        return cls(plan.rows, plan.depth, plan.warps, ranks, columns // width, width, group, each, run, registers)
