"""One shape's two sides with the right answer, and the random operands that several ops share."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import ck_moe
from ck_moe import reference
from ck_moe.reference import PROMISED_ERROR, RelativeError
from ck_moe_weights import QUANTIZATIONS
from vllm_ck_moe.bench.codes import WEIGHT_SPREAD, random_stack
from vllm_ck_moe.bench.results import STOCK_ERROR
from vllm_ck_moe.bench.workload import CHECKED_ROWS, normal, spread

DTYPES = {"fp8": torch.float8_e4m3fn, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
BLOCK_FP8 = QUANTIZATIONS["fp8-block"]
ROW_BLOCK = (1, BLOCK_FP8.block[1])

Call = Callable[[], Any]


class Contender(NamedTuple):
    new_call: Callable[[], Call]  # Each call has its own copy of whatever must come from memory and not from L2.
    sample: Callable[[Any], torch.Tensor]  # the checked rows of a call's output


class Trial(NamedTuple):
    ours: Contender
    peer: Contender
    expected: torch.Tensor
    bound: RelativeError | None = None  # for both sides, where the op itself rounds more than to 16 bits, or not at all

    def error(self, side: str, output: Any) -> RelativeError:
        return reference.relative_error(getattr(self, side).sample(output), self.expected)

    def bound_of(self, side: str) -> RelativeError:
        return self.bound or (PROMISED_ERROR if side == "ours" else STOCK_ERROR)


class Copies:
    """Copies of some inputs, made as they are needed. Two sides may share them, since L2 is emptied between replays."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self._copy = functools.cache(lambda index: [tensor.clone() for tensor in tensors])

    def each(self) -> Iterator[list[torch.Tensor]]:
        return map(self._copy, itertools.count())

    def given_to(self, function: Callable[..., Any]) -> Callable[[], Call]:
        copies = self.each()
        return lambda: functools.partial(function, *next(copies))


class Stack(NamedTuple):
    """Matrices [groups, rows, depth], with a scale for each `block` if they are fp8."""

    values: torch.Tensor
    scales: torch.Tensor | None
    block: tuple[int | None, int | None]

    @classmethod
    def random(
        cls, sizes: tuple[int, int, int], dtype: str, block: tuple[int | None, int | None], device: torch.device
    ) -> "Stack":
        """Of unit variance."""
        if dtype != "fp8":
            return cls(normal(*sizes, dtype=DTYPES[dtype], device=device), None, block)
        quantization = dataclasses.replace(BLOCK_FP8, block=block)
        drawn = random_stack(quantization, (sizes[0], 1, *sizes[1:]), torch.bfloat16, device)
        return cls(drawn.values, drawn.scales / WEIGHT_SPREAD, block)

    def exact(self, group: int | torch.Tensor, rows: slice | torch.Tensor = slice(None)) -> torch.Tensor:
        """In float64. Only a stack with scales for each row can be asked for some of its rows."""
        if self.scales is None:
            return self.values[group, rows].double()
        part = ck_moe.Quantized(self.values[group, rows][None], self.scales[group, rows][None])
        return reference.dequantize(part, "fp8", self.block, gated=False)[0]


def column_major(scales: torch.Tensor) -> torch.Tensor:
    """As DeepEP's low-latency dispatch delivers row scales, and as DeepGEMM reads them with no transposing kernel."""
    return scales.mT.contiguous().mT


class Sample(NamedTuple):
    """Some live rows, spread over the groups."""

    ranks: torch.Tensor  # among all live rows
    groups: torch.Tensor
    rows: torch.Tensor  # within the group

    @classmethod
    def of(cls, counts: torch.Tensor) -> "Sample":
        live = int(counts.sum())
        ranks = spread(live, min(live, CHECKED_ROWS), counts.device)
        groups = torch.searchsorted(counts.cumsum(0), ranks, right=True)
        return cls(ranks, groups, ranks - starts(counts)[groups])

    def from_groups(self, output: torch.Tensor) -> torch.Tensor:
        return output[self.groups, self.rows]


def starts(counts: torch.Tensor) -> torch.Tensor:
    return counts.cumsum(0) - counts
