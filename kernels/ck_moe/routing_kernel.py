"""The device side of routing. Callers pass the index tensors in, so that Triton and Gluon kernels can share it."""

import triton
import triton.language as tl

from ck_moe.primitives import below, laid_out_like, sigmoid, start_next_kernel, wait_for_inputs, widen

# Candidates are ranked by int32 keys. Even NaN ranks above TAKEN, so the ids of a row are always distinct.
TAKEN = tl.constexpr(-(2**31))
NAN_KEY = tl.constexpr(-(2**31) + 2**16)


@triton.jit
def _order_bits(bits: tl.tensor) -> tl.tensor:
    """Sign and magnitude to two's complement: floats then compare as integers, and -0 equals 0."""
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _key(value: tl.tensor) -> tl.tensor:
    return tl.where(value == value, _order_bits(value.to(tl.int32, bitcast=True)), NAN_KEY)


@triton.jit
def _score(logit: tl.tensor, peak: tl.tensor, total: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    if RULE.scoring == "softmax":
        score = tl.exp(logit - peak) / total
    elif RULE.scoring == "sigmoid":
        score = sigmoid(logit)
    else:
        # log(1 + small) loses `small` to rounding; the series keeps it.
        small = tl.exp(-tl.abs(logit))
        series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * 0.25)))
        score = tl.sqrt(tl.maximum(logit, 0.0) + tl.where(small < 0.04, series, tl.log(1.0 + small)))
    return score


@triton.jit
def _take_best(keys: tl.tensor, index: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The lowest index with the largest key along AXIS, and the keys without it."""
    best = tl.min(tl.where(keys == tl.max(keys, AXIS, keep_dims=True), index, 2**30), AXIS, keep_dims=True)
    return best, tl.where(index == best, TAKEN, keys)


@triton.jit
def _value(key: tl.tensor) -> tl.tensor:
    return tl.where(key < 0, -key | TAKEN, key).to(tl.float32, bitcast=True)


@triton.jit
def _keep_best_groups(keys: tl.tensor, column: tl.tensor, RULE: tl.constexpr, TOP_TWO: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = keys.shape[0]
    grouped = keys.reshape(ROWS, RULE.groups_block, RULE.group_size_block)
    column = tl.broadcast(column, keys)[0].reshape(grouped.shape)
    best, rest = _take_best(grouped, column, 2)
    worth = tl.max(grouped, 2, keep_dims=True)
    if TOP_TWO and RULE.experts > RULE.groups:
        worth = _key(_value(worth) + _value(tl.max(rest, 2, keep_dims=True)))
    group = best // RULE.group_size_block
    left = tl.where(group < RULE.groups, worth, TAKEN)
    for _ in tl.static_range(RULE.top_groups):
        left = _take_best(left, group, 1)[1]
    return laid_out_like(tl.where(left == TAKEN, grouped, TAKEN).reshape(keys.shape), keys)


@triton.jit
def choose_experts(
    router: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    place: tl.tensor,
    tokens: tl.tensor,
    RULE: tl.constexpr,
    ranks: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Ids [rows, top_k_block], -1 in padding rows and columns; then softmax's peak and total, for `weigh`.

    `row` is a column of token indices; `column` and `place` count along experts_block and top_k_block. With `ranks`,
    only so many are chosen.
    """
    logits, bias, padding = router
    GROUP_SIZE: tl.constexpr = RULE.experts // RULE.groups
    if RULE.groups == 1 or RULE.group_size_block == GROUP_SIZE:
        expert, real = column, below(column, RULE.experts, RULE.experts_block)
    else:
        member = column % RULE.group_size_block
        expert = column // RULE.group_size_block * GROUP_SIZE + member
        real = (member < GROUP_SIZE) & (expert < RULE.experts)
    live = row < tokens
    logit = widen(tl.load(logits + row.to(tl.int64) * RULE.experts + expert, live & real, 0.0))
    if padding is not None:
        live &= ~tl.load(padding + row, live, True)

    peak, total = 0.0, 1.0
    if RULE.scoring == "softmax" and (bias is not None or not RULE.renormalize):
        peak = tl.max(tl.where(real, logit, -float("inf")), 1, keep_dims=True)
        total = tl.sum(tl.where(real, tl.exp(logit - peak), 0.0), 1, keep_dims=True)
    # Softmax keeps the order of the logits, so unless something is added to it, they can be ranked directly.
    BY_LOGIT: tl.constexpr = RULE.scoring == "softmax" and bias is None
    value = logit if BY_LOGIT else _score(logit, peak, total, RULE)
    if bias is not None:
        value += widen(tl.load(bias + expert, real, 0.0))
    keys = _key(value)
    # A 16-bit logit leaves the low bits of its key free for the id, and one reduction finds both.
    ID_IN_KEY: tl.constexpr = BY_LOGIT and logits.dtype.element_ty != tl.float32
    if ID_IN_KEY:
        keys |= 1023 - expert
    keys = tl.where(real, keys, TAKEN)
    if RULE.groups > 1:
        keys = _keep_best_groups(keys, column, RULE, bias is not None)

    ids = row * 0 + place * 0 - 1
    top = row * 0 + TAKEN
    for rank in range(RULE.top_k if ranks is None else ranks):
        if ID_IN_KEY:
            # These keys differ, and the next below `top` has the largest difference from it, once that wraps round.
            top += tl.max((keys - top).to(tl.uint32), 1, keep_dims=True).to(tl.int32)
            best = 1023 - (top & 1023)
        else:
            best, keys = _take_best(keys, tl.where(real, expert, 2**30), 1)
        ids = tl.where(place == rank, best, ids)
    return tl.where(live, ids, -1), peak, total


@triton.jit
def weigh(router: tl.tuple, row: tl.tensor, choice: tl.tuple, RULE: tl.constexpr) -> tl.tensor:
    """The weights that go with what `choose_experts` returned."""
    logits, bias, _ = router
    ids, peak, total = choice
    logit = widen(tl.load(logits + row.to(tl.int64) * RULE.experts + ids, ids >= 0, 0.0))
    if RULE.scoring == "softmax" and bias is None and RULE.renormalize:  # a softmax over the chosen alone
        peak = tl.max(tl.where(ids >= 0, logit, -float("inf")), 1, keep_dims=True)
    weights = tl.where(ids >= 0, _score(logit, peak, total, RULE), 0.0)
    if RULE.renormalize:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    return weights * RULE.scale


@triton.jit
def local_expert(ids: tl.tensor, expert_map: tl.tensor, GLOBAL: tl.constexpr, LOCAL: tl.constexpr) -> tl.tensor:
    """Each id as an int32 index into this rank's weights, or -1."""
    known = (ids >= 0) & (ids < GLOBAL)
    if expert_map is not None:
        ids = tl.load(expert_map + ids, known, -1)
    return tl.where(known & (ids >= 0) & (ids < LOCAL), ids, -1).to(tl.int32)


@triton.jit(do_not_specialize=["tokens"])
def route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    padding: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    RULE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    wait_for_inputs()
    start_next_kernel()  # any sooner, and the sort's blocks crowd onto the first multiprocessors to fall idle
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column, place = tl.arange(0, RULE.experts_block)[None, :], tl.arange(0, RULE.top_k_block)[None, :]
    choice = choose_experts((logits, bias, padding), row, column, place, tokens, RULE)
    slot, real = row * RULE.top_k + place, (row < tokens) & (place < RULE.top_k)
    tl.store(ids + slot, choice[0], real)
    tl.store(weights + slot, weigh((logits, bias, padding), row, choice, RULE), real)
