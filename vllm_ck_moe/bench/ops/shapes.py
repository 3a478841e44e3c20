"""The kinds of problem that ops are timed on, each with its name, its peer and the least work that it takes."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

from ck_moe_weights import MoEShape

ITEM_BYTES = {"fp8": 1, "bf16": 2, "fp16": 2, "fp32": 4}
DEEP_GEMM = "DeepGEMM"
MATMUL_LOOP = "torch.matmul loop"

_FEW_ROWS, _MANY_ROWS = 32, 1024
_ON_CHIP_BYTES = 227 * 1024  # the shared memory of one H100 block
_LARGE_BYTES = 100e6


class Work(NamedTuple):
    moved_bytes: int
    operations: int = 0


class OpShape:
    dtype: str
    name: str
    kind: str  # the class of shapes that it is summed up with
    peer: str
    work: Work

    def _describe(self, name: str, kind: str, peer: str, work: Work) -> None:
        self.name, self.kind, self.peer, self.work = name, kind, peer, work

    @property
    def needs_vllm(self) -> bool:
        return not self.peer.startswith("torch.")


@dataclass(frozen=True)
class Rows:
    """The live rows of each of `groups` groups. The same counts are drawn in every run."""

    groups: int
    fewest: int
    most: int
    empty: int = 0

    @property
    def counts(self) -> list[int]:
        draw = random.Random(0)
        counts = [0] * self.empty + [draw.randint(self.fewest, self.most) for _ in range(self.groups - self.empty)]
        draw.shuffle(counts)
        return counts

    @property
    def expected(self) -> int:
        return math.ceil(sum(self.counts) / self.groups)

    def __str__(self) -> str:
        return f"{0 if self.empty else self.fewest}-{self.most} rows"


@dataclass
class Flatmm(OpShape):
    rows: Rows
    n: int
    k: int
    dtype: str = "fp8"
    masked: bool = False

    def __post_init__(self) -> None:
        rows, live = self.rows, sum(self.rows.counts)
        inputs = ((rows.groups - rows.empty) * self.n + live) * self.k * ITEM_BYTES[self.dtype]
        work = Work(inputs + 2 * live * self.n, 2 * live * self.n * self.k)
        name = f"{rows.groups}x{self.n}x{self.k} {self.dtype}, {rows}"
        if self.dtype == "fp8":
            kind = "few rows" if rows.most <= _FEW_ROWS else "large groups" if rows.fewest >= _MANY_ROWS else "between"
            self._describe(name, kind, DEEP_GEMM, work)
        else:
            self._describe(name, "16-bit", "torch.bmm" if self.masked else "torch._grouped_mm", work)


@dataclass
class Batched(OpShape):
    """`best_peer` swaps vLLM's Triton experts, as they ship, for the fastest that it has in this dtype."""

    rows: Rows
    capacity: int
    hidden: int
    intermediate: int
    dtype: str
    best_peer: bool = False

    def __post_init__(self) -> None:
        rows, live, weights = self.rows, sum(self.rows.counts), self.layer.weights_per_expert
        inputs = ((rows.groups - rows.empty) * weights + live * self.hidden) * ITEM_BYTES[self.dtype]
        name = f"{rows.groups}x{self.hidden}x{self.intermediate} {self.dtype}, {rows} of {self.capacity}"
        work = Work(inputs + 2 * live * self.hidden, 2 * live * weights)
        if self.best_peer:
            peer = "BatchedDeepGemmExperts" if self.dtype == "fp8" else "BatchedTritonExperts with TMA"
            self._describe(f"{name}, best peer", f"{self.dtype}, best peer", peer, work)
        else:
            self._describe(name, self.dtype, "BatchedTritonExperts", work)

    @property
    def layer(self) -> MoEShape:
        """Each row goes to one expert."""
        return MoEShape(self.rows.groups, 1, self.hidden, self.intermediate)


@dataclass
class Gemms(OpShape):
    """`layout` says whether a [M, K] and b [K, N] are row- or column-major."""

    label: str
    kind: str
    sizes: list[tuple[int, int, int]]  # M, N and K of each group
    dtype: str = "bf16"
    layout: str = "rc"
    persistent: bool = False

    def __post_init__(self) -> None:
        moved = sum((m + n) * k * ITEM_BYTES[self.dtype] + 2 * m * n for m, n, k in self.sizes)
        work = Work(moved, sum(2 * m * n * k for m, n, k in self.sizes))
        peer = "torch._scaled_mm loop" if self.dtype == "fp8" else MATMUL_LOOP
        name = f"{self.label} {self.dtype} {self.layout}{', persistent' if self.persistent else ''}"
        self._describe(name, self.kind, peer, work)


@dataclass
class Softmax(OpShape):
    sizes: tuple[int, ...]
    dtype: str
    dims: tuple[int, ...] = (-1,)

    def __post_init__(self) -> None:
        item = ITEM_BYTES[self.dtype]
        nbytes, row_bytes = item * math.prod(self.sizes), item * math.prod(self.sizes[dim] for dim in self.dims)
        kind = "large, rows on chip" if nbytes >= _LARGE_BYTES and row_bytes <= _ON_CHIP_BYTES else "others"
        over = "" if self.dims == (-1,) else f", dims {','.join(map(str, self.dims))}"
        name = f"{'x'.join(map(str, self.sizes))} {self.dtype}{over}"
        self._describe(name, kind, "torch.softmax", Work(2 * nbytes))


@dataclass
class Sort(OpShape):
    tokens: int
    top_k: int
    experts: int
    tile: int
    dtype: str = "int32"

    def __post_init__(self) -> None:
        name = f"{self.tokens}x{self.top_k} of {self.experts}, tile {self.tile}"
        self._describe(name, "", "moe_align_block_size", Work(2 * 4 * self.tokens * self.top_k))


@dataclass
class SmoothQuant(OpShape):
    """With `experts`, each of a token's `top_k` slots is smoothed for its own."""

    tokens: int
    hidden: int
    experts: int = 0
    top_k: int = 1
    dtype: str = "bf16"

    def __post_init__(self) -> None:
        slots = self.tokens * self.top_k
        inputs = (self.tokens + min(slots, self.experts or 1)) * self.hidden * ITEM_BYTES[self.dtype]
        name = f"{self.tokens}x{self.hidden}" + (f", {self.top_k} of {self.experts}" if self.experts else "")
        kind = "by expert" if self.experts else "plain"
        self._describe(name, kind, "multiply, scaled_int8_quant", Work(inputs + slots * (self.hidden + 4)))
