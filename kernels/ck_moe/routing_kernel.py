"""The device side of routing. `route_rows` serves both the routing kernel and the one-kernel experts."""

import triton
import triton.language as tl

from ck_moe.primitives import below, sigmoid, start_next_kernel, wait_for_inputs, widen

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
def _take_best(keys: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The lowest index with the largest key in each row, and the keys without it."""
    best = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), index, 2**30), 1, keep_dims=True)
    return best, tl.where(index == best, TAKEN, keys)


@triton.jit
def _keep_best_groups(keys: tl.tensor, values: tl.tensor, RULE: tl.constexpr, TOP_TWO: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = keys.shape[0]
    FLAT: tl.constexpr = ROWS * RULE.groups_block
    members = tl.arange(0, RULE.group_size_block)[None, :]
    rest = tl.reshape(keys, (FLAT, RULE.group_size_block))
    values = tl.reshape(values, (FLAT, RULE.group_size_block))
    worth = tl.zeros((FLAT,), tl.float32)
    for _ in tl.static_range(2 if TOP_TWO and RULE.experts > RULE.groups else 1):
        best, rest = _take_best(rest, members)
        worth += tl.sum(tl.where(members == best, values, 0.0), 1)
    groups = tl.arange(0, RULE.groups_block)[None, :]
    left = tl.where(groups < RULE.groups, _key(tl.reshape(worth, (ROWS, RULE.groups_block))), TAKEN)
    for _ in range(RULE.top_groups):
        left = _take_best(left, groups)[1]
    grouped = tl.reshape(keys, (ROWS, RULE.groups_block, RULE.group_size_block))
    return tl.reshape(tl.where((left == TAKEN)[:, :, None], grouped, TAKEN), keys.shape)


@triton.jit
def route_rows(
    logits: tl.tensor, bias: tl.tensor, padding: tl.tensor, rows: tl.tensor, tokens: tl.tensor, RULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Weights and ids [rows, top_k_block]; padding rows and columns have weight 0 and id -1."""
    GROUP_SIZE: tl.constexpr = RULE.experts // RULE.groups
    column = tl.arange(0, RULE.experts_block)[None, :]
    if RULE.groups == 1 or RULE.group_size_block == GROUP_SIZE:
        expert, real = column, below(column, RULE.experts, RULE.experts_block)
    else:
        member = column % RULE.group_size_block
        expert = column // RULE.group_size_block * GROUP_SIZE + member
        real = (member < GROUP_SIZE) & (expert < RULE.experts)
    live = (rows < tokens)[:, None]
    row_logits = logits + rows[:, None].to(tl.int64) * RULE.experts
    logit = widen(tl.load(row_logits + expert, live & real, 0.0))
    if padding is not None:
        live &= ~tl.load(padding + rows[:, None], live, True)

    # Softmax keeps the order of the logits, so unless something is added to it, they can be ranked directly.
    BY_LOGIT: tl.constexpr = RULE.scoring == "softmax" and bias is None
    peak, total = 0.0, 1.0
    if RULE.scoring == "softmax" and not (BY_LOGIT and RULE.renormalize):
        peak = tl.max(tl.where(real, logit, -float("inf")), 1, keep_dims=True)
        total = tl.sum(tl.where(real, tl.exp(logit - peak), 0.0), 1, keep_dims=True)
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
        keys = _keep_best_groups(keys, value, RULE, bias is not None)

    place = tl.arange(0, RULE.top_k_block)[None, :]
    ids = tl.zeros((rows.shape[0], RULE.top_k_block), tl.int32)
    for rank in tl.static_range(RULE.top_k):
        if ID_IN_KEY:
            top = tl.max(keys, 1, keep_dims=True)
            best, keys = 1023 - (top & 1023), tl.where(keys == top, TAKEN, keys)
        else:
            best, keys = _take_best(keys, tl.where(real, expert, 2**30))
        ids = tl.where(place == rank, best, ids)
        if rank == 0 and BY_LOGIT and RULE.renormalize:
            peak = widen(tl.load(row_logits + best, live, 0.0))

    chosen = live & (place < RULE.top_k)
    weights = tl.where(chosen, _score(widen(tl.load(row_logits + ids, chosen, 0.0)), peak, total, RULE), 0.0)
    if RULE.renormalize:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    return weights * RULE.scale, tl.where(chosen, ids, -1)


@triton.jit
def store_routes(
    weights_out: tl.tensor,
    ids_out: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
) -> None:
    place = tl.arange(0, ids.shape[1])[None, :]
    slots, inside = rows[:, None] * TOP_K + place, (rows < tokens)[:, None] & (place < TOP_K)
    tl.store(weights_out + slots, weights, inside)
    tl.store(ids_out + slots, ids, inside)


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
    weights_out: tl.tensor,
    ids_out: tl.tensor,
    tokens: tl.tensor,
    RULE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    start_next_kernel()
    wait_for_inputs()
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    weights, ids = route_rows(logits, bias, padding, rows, tokens, RULE)
    store_routes(weights_out, ids_out, weights, ids, rows, tokens, RULE.top_k)
