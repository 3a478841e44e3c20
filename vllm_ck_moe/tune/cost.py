"""A rough time for a plan, from the resource that limits it. It only tells which are not worth compiling."""

import math
from typing import NamedTuple

from ck_moe.expected_load import Load
from ck_moe.limits import shared_memory
from ck_moe.plans import GemmPlan, GroupedPlan, OneKernelPlan, Plan, Problem, VectorPlan
from vllm_ck_moe.bench.workload import BYTES_PER_SECOND, FLOPS_PER_SECOND

# An H100's rates in a microsecond. Estimates are only compared with each other, so they serve other GPUs too.
_MEMORY_BYTES = BYTES_PER_SECOND / 1e6
_L2_BYTES = 8e6
_FLOPS = FLOPS_PER_SECOND / 1e6
_LATENCY_US = 0.7
_LAUNCH_US = 2.0
_PORTABLE_SHARE = 0.75  # of the tensor cores' rate that plain Triton reaches
_LAST_WAVE = 0.25  # the part of a wave that goes idle when there are several
_MOST_VECTOR_TOKENS = 2  # Past this, the routing and sums of so many small blocks nearly always lose.


class _Kernel(NamedTuple):
    pieces: float  # of work, one block at a time
    resident: int  # blocks on a multiprocessor
    in_flight: float  # bytes that one block has asked for
    memory_bytes: float
    l2_bytes: float
    flops: float

    def time_us(self, processors: int) -> float:
        running = min(self.pieces, processors * max(1, self.resident))
        busy = min(1.0, running / processors)
        loading = self.l2_bytes / min(_L2_BYTES * busy, running * self.in_flight / _LATENCY_US)
        arithmetic = self.flops / (_FLOPS * busy)
        tail = _LAST_WAVE * running / self.pieces if self.pieces > running else 0.0
        return _LAUNCH_US + max(self.memory_bytes / _MEMORY_BYTES, loading, arithmetic) * (1 + tail)


def estimate_us(problem: Problem, tokens: int, plan: Plan) -> float:
    load, processors = Load.expected(problem, tokens), problem.device.processors
    if isinstance(plan, VectorPlan):
        return _vector_us(problem, load) if tokens <= _MOST_VECTOR_TOKENS else math.inf
    resident = problem.device.shared_memory // shared_memory(plan, problem)
    outputs = load.active_experts * load.group * problem.hidden
    if isinstance(plan, OneKernelPlan):
        partial_sums = 4 * outputs * math.ceil(problem.intermediate / plan.slice)
        launches = 1 + (tokens > plan.routed_tokens)
        experts = _one_kernel(problem, load, plan, resident).time_us(processors)
        return experts + launches * _LAUNCH_US + 2 * partial_sums / _L2_BYTES
    gemms = (
        _gemm(problem, load, plan, plan.up, (problem.intermediate * (1 + problem.gated), problem.hidden), resident),
        _gemm(problem, load, plan, plan.down, (problem.hidden, problem.intermediate), resident),
    )
    return sum(gemm.time_us(processors) for gemm in gemms) + 3 * _LAUNCH_US + 2 * outputs / _MEMORY_BYTES


def _vector_us(problem: Problem, load: Load) -> float:
    """An expert's weights are read again for each of its tokens."""
    return 2 * _LAUNCH_US + load.weights * load.group * problem.weight_bits / 8 / _MEMORY_BYTES


def _one_kernel(problem: Problem, load: Load, plan: OneKernelPlan, resident: int) -> _Kernel:
    size = problem.weight_bits / 8
    up, down = plan.up_stages * plan.up_depth * (1 + problem.gated), plan.down_stages * plan.down_rows
    in_flight, moved = (2 * up + down) / 3 * plan.slice * size, load.weights * size
    return _Kernel(load.slices(plan.slice), resident, in_flight, moved, moved, 2 * load.weights * plan.tokens)


def _gemm(
    problem: Problem, load: Load, plan: GroupedPlan, gemm: GemmPlan, matrix: tuple[int, int], resident: int
) -> _Kernel:
    (rows, depth), size, hopper = matrix, problem.weight_bits / 8, gemm.pipeline == "hopper"
    blocks = math.ceil(rows / gemm.rows)
    pieces = load.active_experts * max(1.0, load.group / plan.tile + 0.5) * blocks
    # The Hopper kernels multiply less than a whole tile where it is short.
    narrowest = plan.tile >> max(1, gemm.widths - 1) if hopper else plan.tile
    multiplied = load.active_experts * max(narrowest, load.group + narrowest / 2)
    share = (2 if plan.quantize else 1) * (1 if hopper else _PORTABLE_SHARE)
    column_bytes = gemm.rows * size + min(plan.tile, load.group) * (1 if plan.quantize else 2)
    return _Kernel(
        pieces,
        gemm.blocks or resident,
        in_flight=gemm.stages * gemm.depth * column_bytes,
        memory_bytes=load.active_experts * rows * depth * size,
        l2_bytes=pieces * depth * column_bytes,
        flops=2 * multiplied * blocks * gemm.rows * depth / share,
    )
