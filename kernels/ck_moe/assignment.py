"""Which expert and which tokens a block of the one-kernel form works on, found with no sort.

All tokens fit in one tile, so a token's column is its index. `token` [rows, 1] and `place` [1, top_k_block] are the
caller's index tensors.
"""

import triton
import triton.language as tl

from ck_moe.primitives import widen
from ck_moe.routing_kernel import choose_experts, local_expert, weigh


@triton.constexpr_function
def slice_count(intermediate: int, width: int) -> int:
    return (intermediate + width - 1) // width


@triton.jit
def block_position(UP: tl.constexpr, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The owner, which `find_expert` turns into an expert, and the index of the slice."""
    SLICES: tl.constexpr = slice_count(UP.rows, PLAN.slice)
    return tl.program_id(0) // SLICES, tl.program_id(0) % SLICES


@triton.jit
def _slots(token: tl.tensor, place: tl.tensor, tokens: tl.tensor, LAYER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return token * LAYER.top_k + place, (token < tokens) & (place < LAYER.top_k)


@triton.jit
def read_routes(
    routes: tl.tuple,
    router: tl.tuple,
    token: tl.tensor,
    column: tl.tensor,
    place: tl.tensor,
    tokens: tl.tensor,
    ROUTING: tl.constexpr,
    LAYER: tl.constexpr,
) -> tl.tuple:
    """The ids, then what `read_weights` needs. Without ROUTING they come from `routes`."""
    if ROUTING is None:
        slot, real = _slots(token, place, tokens, LAYER)
        choice = tl.load(routes[1] + slot, real, -1), tl.load(routes[0] + slot, real, 0.0)
    else:
        choice = choose_experts(router, token, column, place, tokens, ROUTING)
    return choice


@triton.jit
def read_weights(
    routes: tl.tuple,
    router: tl.tuple,
    choice: tl.tuple,
    token: tl.tensor,
    place: tl.tensor,
    tokens: tl.tensor,
    ROUTING: tl.constexpr,
    LAYER: tl.constexpr,
) -> tl.tensor:
    """With ROUTING, the first block also leaves the ids in `routes` for `combine`."""
    if ROUTING is None:
        weights = widen(choice[1])
    else:
        slot, real = _slots(token, place, tokens, LAYER)
        tl.store(routes[1] + slot, choice[0], real & (tl.program_id(0) == 0))
        weights = weigh(router, token, choice, ROUTING)
    return weights


@triton.jit
def find_expert(
    ids: tl.tensor,
    expert_map: tl.tensor,
    owner: tl.tensor,
    token: tl.tensor,
    place: tl.tensor,
    tokens: tl.tensor,
    LAYER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The expert, which slots name it, and how many passes they take: 0 or 1, unless a token names it twice.

    `owner` counts experts, or slots when those are fewer; then an expert's first slot does its work.
    """
    ids = local_expert(ids, expert_map, LAYER.global_experts, LAYER.experts)
    slot, real = _slots(token, place, tokens, LAYER)
    by_slot = tokens * LAYER.top_k < LAYER.experts
    expert = tl.where(by_slot, tl.max(tl.max(tl.where(real & (slot == owner), ids, -1), 1), 0), owner)
    mine = (ids == expert) & (expert >= 0)
    # An earlier slot counts for more than any top_k, so that one reduction tells both.
    passes = tl.max(tl.sum(tl.where(mine, tl.where(by_slot & (slot < owner), 64, 1), 0), 1), 0)
    return expert, mine, tl.where(passes < 64, passes, 0)


@triton.jit
def _spread(values: tl.tensor, column: tl.tensor, FILL: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = values.shape[0]
    return tl.where(column < ROWS, tl.gather(values, column % ROWS, 0), FILL)


@triton.jit
def take_slots(
    mine: tl.tensor, weights: tl.tensor, token: tl.tensor, place: tl.tensor, column: tl.tensor, LAYER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For one pass: each tile column's slot (or -1) and weight, and what is left of `mine`."""
    slot = tl.where(mine, token * LAYER.top_k + place, -1)
    taken = tl.max(slot, 1)
    now = mine & (slot == taken[:, None])
    return _spread(taken, column, -1), _spread(tl.sum(tl.where(now, weights, 0.0), 1), column, 0.0), mine & ~now
