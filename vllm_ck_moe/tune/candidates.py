"""The plans worth trying against the best so far: those of nearby batch sizes, and its own with one setting moved."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import triton

from ck_moe.expected_load import Load
from ck_moe.limits import find_fault, shared_memory
from ck_moe.plans import GemmPlan, GroupedPlan, OneKernelPlan, Plan, Problem, ProductPlan, VectorPlan
from ck_moe.rule_of_thumb import guess_plan, runnable_plans
from ck_moe.rule_vector import vector_plan
from vllm_ck_moe.tune.cost import estimate_us

_HOPELESS = 1.25  # times the estimate for the best plan
_MOST_STAGES = 8
_MOST_ROUTED = 8  # tokens whose routing every block may repeat
_KEPT_BYTES = 48e6  # No L2 holds more.


def challengers(problem: Problem, tokens: int, best: Plan, neighbours: Iterable[Plan]) -> list[Plan]:
    """Runnable plans, the most promising first. `neighbours` are the best plans for other token counts."""
    cost = functools.partial(estimate_us, problem, tokens)
    others = [_stretched(plan, tokens) for plan in (*neighbours, *_guesses(problem, tokens))]
    moves = {VectorPlan: _vector_moves, OneKernelPlan: _one_kernel_moves, GroupedPlan: _grouped_moves}[type(best)]

    def promising(plans: Iterable[Plan]) -> list[Plan]:
        runnable = (plan for plan in plans if plan != best and not find_fault(plan, problem))
        return sorted((plan for plan in runnable if cost(plan) <= _HOPELESS * cost(best)), key=cost)

    moved = (_stretched(plan, tokens) for plan in moves(problem, tokens, best))  # type: ignore[operator]
    return list(dict.fromkeys(promising(others) + promising(moved)))


def change_id(best: Plan, challenger: Plan) -> str:
    """Names what the challenger does otherwise. A down GEMM that lost need not be tried again behind a new up GEMM."""
    return hashlib.sha256(repr(sorted(_kernels(challenger) - _kernels(best))).encode()).hexdigest()[:12]


def _kernels(plan: Plan) -> set[str]:
    if isinstance(plan, OneKernelPlan):
        return {repr(plan)}
    if isinstance(plan, VectorPlan):
        return {repr((plan.routed, name, getattr(plan, name))) for name in ("up", "down")}
    return {repr((plan.tile, plan.quantize, *rest)) for rest in ((plan.up,), (plan.down, plan.keep))}


@functools.cache
def _guesses(problem: Problem, tokens: int) -> list[Plan]:
    """The rule's choices around this token count, its second choice here, and its vector plan."""
    nearby = [guess_plan(problem, max(1, round(tokens * factor))) for factor in (1, 2, 1 / 2, 4, 1 / 4)]
    return [*nearby, *list(runnable_plans(problem, tokens))[1:2], vector_plan(problem)]


def _stretched(plan: Plan, tokens: int) -> Plan:
    if not isinstance(plan, OneKernelPlan):
        return plan
    routed = plan.routed_tokens if tokens <= plan.routed_tokens else 0
    return replace(plan, tokens=max(plan.tokens, triton.next_power_of_2(tokens)), routed_tokens=routed)


def _around(size: int) -> tuple[int, int]:
    return size // 2, size * 2


def _vector_moves(problem: Problem, tokens: int, plan: VectorPlan) -> Iterator[Plan]:
    yield from (replace(plan, up=product) for product in _product_moves(plan.up))
    yield from (replace(plan, down=product) for product in _product_moves(plan.down))
    yield replace(plan, routed=not plan.routed)


def _product_moves(product: ProductPlan) -> Iterator[ProductPlan]:
    """Each setting alone, and then with a depth that leaves a thread as many weights."""
    changed: Callable[..., ProductPlan] = functools.partial(replace, product)
    yield from (
        changed(**{name: size}) for name in ("warps", "depth", "rows") for size in _around(getattr(product, name))
    )
    yield from (changed(warps=warps, depth=product.depth * warps // product.warps) for warps in _around(product.warps))
    yield from (changed(rows=rows, depth=product.depth * product.rows // rows) for rows in _around(product.rows))


def _one_kernel_moves(problem: Problem, tokens: int, plan: OneKernelPlan) -> Iterator[Plan]:
    for width in _around(plan.slice):
        yield replace(plan, slice=width)
        # The same bytes in a step.
        depth, rows = (size * plan.slice // width for size in (plan.up_depth, plan.down_rows))
        yield replace(plan, slice=width, up_depth=max(64, depth), down_rows=max(64, rows))
    for size, stages in (("up_depth", "up_stages"), ("down_rows", "down_stages")):
        yield from (replace(plan, **{size: other}) for other in _around(getattr(plan, size)))  # type: ignore[arg-type]
        yield from (replace(plan, **{stages: n}) for n in _other_stages(getattr(plan, stages)))  # type: ignore[arg-type]
    yield replace(plan, warps=8 if plan.warps == 4 else 4)
    yield replace(plan, tokens=8)
    if tokens <= _MOST_ROUTED:
        yield from (replace(plan, routed_tokens=routed) for routed in (0, triton.next_power_of_2(tokens)))
    if plan.pipeline == "hopper":
        yield replace(plan, feeders=not plan.feeders)
        yield replace(plan, prefetch=0 if plan.prefetch else 8192)


def _other_stages(stages: int) -> list[int]:
    return [other for other in (stages + 1, stages - 1) if 2 <= other <= _MOST_STAGES]


def _grouped_moves(problem: Problem, tokens: int, plan: GroupedPlan) -> Iterator[Plan]:
    load = Load.expected(problem, tokens)
    decodes = problem.scheme is not None and not plan.quantize
    for gemm in _gemm_moves(plan.up, load, decodes, plan.tile):
        yield replace(plan, up=_fitted(problem, plan, gemm))
    for gemm in _gemm_moves(plan.down, load, decodes, plan.tile):
        yield replace(plan, down=_fitted(problem, plan, gemm))
    for tile in _around(plan.tile):
        tiled = replace(plan, tile=tile)
        # The narrowest MMA stays as it is.
        more = (1 if tile > plan.tile else -1) * (plan.up.widths > 1)
        up, down = (_fitted(problem, tiled, replace(each, widths=each.widths + more)) for each in (plan.up, plan.down))
        yield replace(tiled, up=up, down=down)
    if plan.keep or load.active_experts * load.group * problem.hidden * problem.dtype.itemsize <= _KEPT_BYTES:
        yield replace(plan, keep=not plan.keep)


def _gemm_moves(gemm: GemmPlan, load: Load, decodes: bool, tile: int) -> Iterator[GemmPlan]:
    """A move that halves a stage takes more of them. One that takes too many is trimmed by `_fitted`."""
    changed: Callable[..., GemmPlan] = functools.partial(replace, gemm)
    deeper = min(_MOST_STAGES, gemm.stages * 3 // 2)
    yield from (changed(rows=gemm.rows * 2), changed(rows=gemm.rows // 2, stages=deeper))
    yield from (changed(depth=gemm.depth * 2), changed(depth=gemm.depth // 2, stages=deeper))
    yield from (changed(stages=stages) for stages in _other_stages(gemm.stages))
    if load.group > tile / 2:
        yield from (changed(band=band) for band in ((4, 16, 1) if gemm.band > 1 else (8,)))
    if gemm.pipeline == "portable":
        yield from (changed(warps=8 if gemm.warps == 4 else 4), changed(blocks=0 if gemm.blocks else 2))
        return
    if load.memory_bound:
        yield changed(in_turn=not gemm.in_turn)
        yield from (changed(prefetch=size) for size in ((0, *_around(gemm.prefetch)) if gemm.prefetch else (65536,)))
    if decodes:
        yield from (changed(blocks=gemm.blocks + 1), changed(blocks=gemm.blocks - 1, stages=deeper))
        yield from (changed(pieces=pieces) for pieces in _around(gemm.pieces) if tile > 16)
        yield changed(blocks=1, depth=gemm.depth * 2, stages=deeper)
        yield from (changed(widths=gemm.widths + 1), changed(widths=gemm.widths - 1))


def _fitted(problem: Problem, plan: GroupedPlan, gemm: GemmPlan) -> GemmPlan:
    """With no more stages than let all its blocks be resident."""
    room = problem.device.shared_memory // max(1, gemm.blocks)
    while gemm.stages > 2 and shared_memory(replace(plan, up=gemm, down=gemm), problem) > room:
        gemm = replace(gemm, stages=gemm.stages - 1)
    return gemm
