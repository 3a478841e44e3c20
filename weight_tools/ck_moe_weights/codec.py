"""Converting one piece, and getting it back with the help of its record."""

from __future__ import annotations

import struct
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np
import torch
import xxhash

from ck_moe_weights import panels
from ck_moe_weights.buffers import buffer
from ck_moe_weights.marker import PANEL_ROWS, Matrix
from ck_moe_weights.packing import pack_panels
from ck_moe_weights.pieces import Piece
from ck_moe_weights.shards import ITEM_BYTES

_ROUNDED = np.dtype([("position", "<u4"), ("bits", "<i2")])
_RECORD_HEAD = struct.Struct("<QQI")
_ITEMS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_BLOCK_BYTES = 1 << 21  # packed at a time, to stay in the cache


@dataclass(frozen=True)
class Record:
    """A piece's checksums, and the weights that packing rounded. The second checksum covers all the rest."""

    plain_sum: int
    stored_sum: int
    rounded: bytes

    @classmethod
    def read(cls, file: BinaryIO, piece: Piece) -> Record | None:
        """None if the file ends first, or holds what cannot be a record."""
        if len(head := file.read(_RECORD_HEAD.size)) < _RECORD_HEAD.size:
            return None
        plain_sum, stored_sum, count = _RECORD_HEAD.unpack(head)
        if count > piece.plain.size // 2:
            return None
        record = cls(plain_sum, stored_sum, file.read(count * _ROUNDED.itemsize))
        return record if record.count == count else None

    def __bytes__(self) -> bytes:
        return _RECORD_HEAD.pack(self.plain_sum, self.stored_sum, self.count) + self.rounded

    @property
    def count(self) -> int:
        return len(self.rounded) // _ROUNDED.itemsize

    def vouches_for(self, stored: np.ndarray) -> bool:
        return self.stored_sum == _stored_sum(stored, self.plain_sum, self.rounded)


def checksum(data: np.ndarray | bytes, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(memoryview(data), seed)  # type: ignore[arg-type]


def encode(piece: Piece, plain: np.ndarray) -> tuple[np.ndarray, Record]:
    """The stored bytes last until this thread's next piece."""
    stored, rounded = plain, b""
    if matrix := piece.matrix:
        stored = buffer("stored", piece.stored.size)
        rows, target = _rows(piece, matrix, plain), _panels(piece, matrix, stored)
        try:
            rounded = _pack(rows, target) if matrix.packed else _shuffle(matrix, rows, target)
        except ValueError as error:
            raise ValueError(f"cannot pack {piece.tensor.name}: {error}") from error
    plain_sum = checksum(plain)
    return stored, Record(plain_sum, _stored_sum(stored, plain_sum, rounded), rounded)


def decode(piece: Piece, stored: np.ndarray, record: Record) -> np.ndarray | None:
    """The plain bytes, or None if the piece or its record is damaged."""
    if not record.vouches_for(stored):
        return None
    plain = stored
    if matrix := piece.matrix:
        columns = (matrix.out_in if matrix.packed else matrix.size)[1]
        block = replace(matrix, shape=(piece.rows, columns), transposed=False)
        rows = panels.restore(block, _panels(piece, matrix, stored)).contiguous().view(_items(piece))
        if record.rounded:
            rounded = np.frombuffer(record.rounded, _ROUNDED)
            rows.numpy().ravel()[rounded["position"]] = rounded["bits"]
        plain = (rows.T.contiguous() if matrix.packed and matrix.transposed else rows).flatten().numpy().view(np.uint8)
    return plain if checksum(plain) == record.plain_sum else None


def _stored_sum(stored: np.ndarray, plain_sum: int, rounded: bytes) -> int:
    return checksum(rounded + plain_sum.to_bytes(8, "little"), checksum(stored))


def _items(piece: Piece) -> torch.dtype:
    """Integers, so that every bit is kept."""
    return _ITEMS[ITEM_BYTES[piece.tensor.dtype]]


def _rows(piece: Piece, matrix: Matrix, plain: np.ndarray) -> torch.Tensor:
    items = torch.from_numpy(plain).view(_items(piece))
    return items.view(-1, piece.rows).T if matrix.packed and matrix.transposed else items.view(piece.rows, -1)


def _panels(piece: Piece, matrix: Matrix, stored: np.ndarray) -> torch.Tensor:
    return (
        torch.from_numpy(stored).view(torch.uint8 if matrix.packed else _items(piece)).view(-1, matrix.stored_shape[-1])
    )


def _shuffle(matrix: Matrix, rows: torch.Tensor, target: torch.Tensor) -> bytes:
    panels.fill_tiles(matrix, panels.whole_panels(rows), target)
    return b""


def _pack(rows: torch.Tensor, target: torch.Tensor) -> bytes:
    depth, found = rows.shape[1], []
    step = max(1, _BLOCK_BYTES // (PANEL_ROWS * depth * 2))
    for first in range(0, len(target), step):
        block = rows[first * PANEL_ROWS : (first + step) * PANEL_ROWS]
        if not block.is_contiguous():
            block = torch.from_numpy(buffer("turned", block.nbytes)).view(block.dtype).view(block.shape).copy_(block)
        block = panels.whole_panels(block)
        positions = pack_panels(block.view(torch.bfloat16), target[first : first + step])
        rounded = np.empty(len(positions), _ROUNDED)
        rounded["position"], rounded["bits"] = positions + first * PANEL_ROWS * depth, block.numpy().ravel()[positions]
        found.append(rounded.tobytes())
    return b"".join(found)
