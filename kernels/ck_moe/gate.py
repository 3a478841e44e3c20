"""The router's linear layer for a few tokens, as a kernel that the layer's next one can start behind."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ck_moe.launch import FLOATS, dense, dense_or_none, describe, keeping_loads_in_flight, launch
from ck_moe.moe import check_devices
from ck_moe.primitives import below, narrow, prefetch, start_next_kernel, wait_for_inputs, widen
from ck_moe.replay import run_chain

GATE_TOKENS = (1, 4, 16)  # Each has a kernel, which also takes the counts down to the one before.
GATE_DTYPES = (torch.bfloat16, torch.float16)

_MOST_LOGITS = 32  # of one block: each takes a register in every thread


class GatePlan(NamedTuple):
    """A block makes `tokens` x `experts` logits from whole rows, so no sum crosses blocks."""

    tokens: int
    experts: int
    warps: int


def gate_logits(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    *,
    plan: GatePlan | None = None,
) -> torch.Tensor:
    """x [T, H] @ weight [E, H].T + bias [E], summed in fp32 and rounded once, to `dtype` or else to x's."""
    if x.ndim != 2 or weight.ndim != 2 or x.shape[1] != weight.shape[1] or not weight.numel():
        raise ValueError(f"x and weight must be [T, H] and [E, H], not {list(x.shape)} and {list(weight.shape)}")
    (tokens, hidden), experts = x.shape, weight.shape[0]
    if tokens > GATE_TOKENS[-1]:
        raise ValueError(f"the gate takes at most {GATE_TOKENS[-1]} tokens, not {tokens}")
    if x.dtype != weight.dtype or x.dtype not in GATE_DTYPES:
        raise ValueError(f"x and weight must both be bfloat16 or float16, not {x.dtype} and {weight.dtype}")
    if bias is not None and (bias.shape != (experts,) or bias.dtype not in FLOATS):
        raise ValueError(f"bias must be floats of shape [{experts}], not {bias.dtype} {list(bias.shape)}")
    if dtype is not None and dtype not in FLOATS:
        raise ValueError(f"dtype must be bfloat16, float16 or float32, not {dtype}")
    check_devices(x, weight=weight, bias=weight if bias is None else bias)
    logits = x.new_empty((tokens, experts), dtype=dtype)
    if tokens:
        plan = plan or choose_gate_plan(tokens, experts, hidden, describe(x.device).processors)
        run_chain(_launch_gate, plan, (dense(x), dense(weight), dense_or_none(bias), logits), x.device)
    return logits


@functools.cache
def choose_gate_plan(tokens: int, experts: int, hidden: int, processors: int) -> GatePlan:
    """About one block a multiprocessor, and as square as can be, which reads the least."""
    most = next(count for count in GATE_TOKENS if count >= tokens)
    logits = min(triton.next_power_of_2(triton.cdiv(most * experts, processors)), _MOST_LOGITS)
    side = min(most, 1 << (logits.bit_length() - 1) // 2)
    return GatePlan(side, logits // side, 8 if hidden >= 2048 else 4)


def _launch_gate(
    plan: GatePlan, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, logits: torch.Tensor
) -> None:
    tokens, experts = logits.shape
    grid = triton.cdiv(experts, plan.experts), triton.cdiv(tokens, plan.tokens)
    sizes = tokens, experts, x.shape[1], plan.tokens, plan.experts, 32 * plan.warps
    launch(_gate_kernel, grid, x.device, x, weight, bias, logits, *sizes, **keeping_loads_in_flight(plan.warps))


@triton.jit(do_not_specialize=["tokens"])
def _gate_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    LOAD: tl.constexpr = 8  # values in 16 bytes
    STEP: tl.constexpr = THREADS * LOAD
    # The blocks that share rows of weights each ask for a part of them.
    LOADS: tl.constexpr = BLOCK_EXPERTS * HIDDEN // LOAD
    share = tl.cdiv(LOADS, tl.num_programs(1))
    first = tl.program_id(0) * LOADS + tl.program_id(1) * share
    prefetch(weight + first * LOAD, 16 * tl.minimum(share, EXPERTS * HIDDEN // LOAD - first))

    token = tl.program_id(1) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    expert = tl.program_id(0) * BLOCK_EXPERTS + tl.arange(0, BLOCK_EXPERTS)[None, :]
    # Spare rows repeat the last one, and are not stored.
    inputs = x + tl.minimum(token, tokens - 1)[:, :, None] * HIDDEN
    weights = weight + tl.minimum(expert, EXPERTS - 1)[:, :, None] * HIDDEN
    wait_for_inputs()
    if tokens > 1:  # One token's few expert blocks would crowd onto the multiprocessors that have room.
        start_next_kernel()
    if bias is not None:
        offset = widen(tl.load(bias + tl.minimum(expert, EXPERTS - 1)))
    sums = tl.zeros((BLOCK_TOKENS, BLOCK_EXPERTS, THREADS), tl.float32)
    for start in tl.static_range(0, HIDDEN, STEP):
        column = start + tl.arange(0, STEP)[None, None, :]
        inside = below(column, HIDDEN, STEP)
        products = widen(tl.load(inputs + column, inside, 0.0)) * widen(tl.load(weights + column, inside, 0.0))
        sums += tl.sum(products.reshape(BLOCK_TOKENS, BLOCK_EXPERTS, THREADS, LOAD), 3)
    total = tl.sum(sums, 2)
    if bias is not None:
        total += offset
    wanted = (token < tokens) & (expert < EXPERTS)
    tl.store(logits + token * EXPERTS + expert, narrow(total, logits.dtype.element_ty), wanted)
