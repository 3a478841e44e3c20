"""What is noted of each converted piece, so that it can be checked and restored exactly."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import xxhash

from ck_moe_weights.pieces import Piece

ROUNDED = np.dtype([("position", "<u4"), ("bits", "<i2")])
_HEAD = struct.Struct("<QQI")


def checksum(data: np.ndarray | bytes) -> int:
    return xxhash.xxh3_64_intdigest(memoryview(data))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Record:
    """A piece's checksums, and the weights that packing rounded. The second checksum covers all the rest."""

    plain_sum: int
    stored_sum: int
    rounded: bytes

    @classmethod
    def of(cls, plain: np.ndarray, stored: np.ndarray, rounded: bytes) -> Record:
        plain_sum = checksum(plain)
        return cls(plain_sum, _stored_sum(stored, plain_sum, rounded), rounded)

    @classmethod
    def read(cls, file: BinaryIO, piece: Piece) -> Record | None:
        """None if the file ends first, or holds what cannot be a record."""
        if len(head := file.read(_HEAD.size)) < _HEAD.size:
            return None
        plain_sum, stored_sum, count = _HEAD.unpack(head)
        if count > piece.plain.size // 2:
            return None
        record = cls(plain_sum, stored_sum, file.read(count * ROUNDED.itemsize))
        return record if record.count == count else None

    def __bytes__(self) -> bytes:
        return _HEAD.pack(self.plain_sum, self.stored_sum, self.count) + self.rounded

    @property
    def count(self) -> int:
        return len(self.rounded) // ROUNDED.itemsize

    def vouches_for(self, stored: np.ndarray) -> bool:
        return self.stored_sum == _stored_sum(stored, self.plain_sum, self.rounded)


def _stored_sum(stored: np.ndarray, plain_sum: int, rounded: bytes) -> int:
    digest = xxhash.xxh3_64(rounded, seed=checksum(stored))
    digest.update(plain_sum.to_bytes(8, "little"))
    return digest.intdigest()
