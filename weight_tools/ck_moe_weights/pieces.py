"""Cutting a shard into pieces of a few megabytes, and where the bytes of each lie before and after conversion."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from ck_moe_weights.marker import PANEL_ROWS, Matrix
from ck_moe_weights.shards import ITEM_BYTES, Shard, Tensor

PIECE_BYTES = 1 << 21
_STRIP_PIECES = 8  # a strip of columns touches every row, so it is made wider
_MAPPED_BYTES = 1 << 24


@dataclass(frozen=True, slots=True)
class Span:
    """`count` runs of `length` bytes, `stride` apart."""

    start: int
    length: int
    count: int = 1
    stride: int = 0

    @property
    def size(self) -> int:
        return self.length * self.count

    def read(self, file: BinaryIO, into: np.ndarray) -> np.ndarray:
        """`into` has `size` bytes."""
        if self.count > 1:
            self._gather(file, into.reshape(self.count, self.length))
            return into
        offset, rest = self.start, into.data
        while rest:
            if not (done := os.preadv(file.fileno(), [rest], offset)):
                raise ValueError(f"{file.name} became shorter while it was being read")
            offset, rest = offset + done, rest[done:]
        return into

    def write(self, file: BinaryIO, data: np.ndarray) -> None:
        for index, run in enumerate(data.reshape(self.count, self.length)):
            offset, rest = self.start + index * self.stride, run.data
            while rest:
                done = os.pwrite(file.fileno(), rest, offset)
                offset, rest = offset + done, rest[done:]

    def _gather(self, file: BinaryIO, runs: np.ndarray) -> None:
        """Mapping takes half the time of a read for each run. Mapped pages count as memory, so few are at once."""
        step = max(1, _MAPPED_BYTES // self.stride)
        for first in range(0, self.count, step):
            part, start = runs[first : first + step], self.start + first * self.stride
            skipped = start % mmap.ALLOCATIONGRANULARITY
            length = skipped + (len(part) - 1) * self.stride + self.length
            with mmap.mmap(file.fileno(), length, prot=mmap.PROT_READ, offset=start - skipped) as window:
                part[:] = np.ndarray(part.shape, np.uint8, window, skipped, (self.stride, 1))


@dataclass(frozen=True, slots=True)
class Piece:
    """Whole panels of one matrix, of which `rows` are no padding; or, with no `matrix`, bytes that stay as they are."""

    tensor: Tensor
    plain: Span
    stored: Span
    matrix: Matrix | None = None
    rows: int = 0


def cut(plain: Shard, stored: Shard, matrices: dict[str, Matrix], piece_bytes: int) -> Iterator[Piece]:
    """In the order of the stored bytes. The undo files depend on this rule, which docs/format.md gives."""
    for tensor, counterpart in zip(plain.tensors, stored.tensors, strict=True):
        source, target = len(plain.header) + tensor.start, len(stored.header) + counterpart.start
        if matrix := matrices.get(tensor.name):
            yield from _cut_matrices(tensor, matrix, source, target, piece_bytes)
            continue
        for offset in range(0, tensor.size, piece_bytes):
            length = min(piece_bytes, tensor.size - offset)
            yield Piece(tensor, Span(source + offset, length), Span(target + offset, length))


def _cut_matrices(tensor: Tensor, matrix: Matrix, source: int, target: int, piece_bytes: int) -> Iterator[Piece]:
    item, turned = ITEM_BYTES[tensor.dtype], matrix.packed and matrix.transposed
    rows, columns = matrix.out_in if turned else matrix.size
    panel_bytes = matrix.stored_shape[-1] * (1 if matrix.packed else item)
    step = PANEL_ROWS * max(1, piece_bytes * (_STRIP_PIECES if turned else 1) // (PANEL_ROWS * columns * item))
    for expert in range(math.prod(matrix.stack)):
        start = source + expert * rows * columns * item
        for row in range(0, rows, step):
            count = min(step, rows - row)
            plain = Span(start + row * columns * item, count * columns * item)
            if turned and count < rows:
                plain = Span(start + row * item, count * item, columns, rows * item)
            stored = Span(target, -(-count // PANEL_ROWS) * panel_bytes)
            yield Piece(tensor, plain, stored, matrix, count)
            target += stored.length
