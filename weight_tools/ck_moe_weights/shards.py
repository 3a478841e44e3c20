"""The header of a safetensors file. Its tensors are only ever read as ranges of bytes, so any dtype will do."""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ck_moe_weights.marker import KEY, VERSION, Matrix

ITEM_BYTES = {"U8": 1, "I8": 1, "F8_E4M3": 1, "BF16": 2, "F16": 2, "F32": 4, "I32": 4}  # the dtypes of experts
LFS_POINTER = b"version https://git-lfs"
_METADATA = "__metadata__"
_LARGEST_HEADER = 100_000_000  # as in safetensors


class DamagedShard(ValueError):
    """A shard that is there, and that no loader could read."""


@dataclass(frozen=True, slots=True)
class Tensor:
    """`start` counts from the end of the header."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int


@dataclass(frozen=True)
class Shard:
    """`header` is all that precedes the data, and `tensors` are in the order of their bytes."""

    header: bytes
    metadata: dict[str, Any]
    tensors: list[Tensor]

    @property
    def size(self) -> int:
        return len(self.header) + sum(tensor.size for tensor in self.tensors)

    @classmethod
    def read(cls, path: Path) -> Shard:
        """Raises ValueError, naming the file, unless it is a whole safetensors file."""
        with path.open("rb") as file:
            shard, size = cls.parse(file), os.fstat(file.fileno()).st_size
        if size != shard.size:
            cause = "is cut short" if size < shard.size else "is damaged"
            raise DamagedShard(f"{path} {cause}: it has {size:,} bytes, and its header describes {shard.size:,}")
        return shard

    @classmethod
    def parse(cls, file: BinaryIO) -> Shard:
        """From the header with which a file starts."""
        prefix = file.read(8)
        if prefix == LFS_POINTER[:8]:
            raise ValueError(f"{file.name} is only a Git LFS pointer: run `git lfs pull`")
        try:
            length = int.from_bytes(prefix, "little")
            if not 0 < length <= _LARGEST_HEADER or len(text := file.read(length)) < length:
                raise ValueError("it has no whole header")
            entries = json.loads(text.decode())
            metadata = dict(entries.pop(_METADATA, None) or {})
            tensors = sorted((_tensor(*entry) for entry in entries.items()), key=lambda each: (each.start, each.size))
            end = 0
            for tensor in tensors:
                if tensor.start != end:
                    raise ValueError(f"{tensor.name} overlaps another tensor or follows a gap")
                end += tensor.size
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise DamagedShard(f"{file.name} is damaged or incomplete: {error}") from error
        return cls(prefix + text, metadata, tensors)

    def converted(self, matrices: dict[str, Matrix]) -> Shard:
        """The same tensors in the same order, with the named ones in their stored form."""
        tensors, end = [], 0
        for tensor in self.tensors:
            dtype, shape, size = tensor.dtype, tensor.shape, tensor.size
            if matrix := matrices.get(tensor.name):
                dtype, shape = "U8" if matrix.packed else dtype, matrix.stored_shape
                size = math.prod(shape) * ITEM_BYTES[dtype]
            tensors.append(Tensor(tensor.name, dtype, shape, end, size))
            end += size
        # transformers refuses metadata that names no format.
        return self.build({"format": "pt"} | self.metadata | {KEY: str(VERSION)}, tensors)

    @classmethod
    def build(cls, metadata: dict[str, Any], tensors: list[Tensor]) -> Shard:
        entries = {
            each.name: {"dtype": each.dtype, "shape": each.shape, "data_offsets": [each.start, each.start + each.size]}
            for each in tensors
        }
        text = json.dumps({_METADATA: metadata} | entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return cls(len(text).to_bytes(8, "little") + text, metadata, tensors)


def _tensor(name: str, entry: dict[str, Any]) -> Tensor:
    dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, end - start)):
        raise ValueError(f"the shape or offsets of {name} are no whole numbers")
    if dtype in ITEM_BYTES and math.prod(shape) * ITEM_BYTES[dtype] != end - start:
        raise ValueError(f"{name} has {end - start:,} bytes, which do not make {dtype} {list(shape)}")
    return Tensor(name, dtype, shape, start, end - start)
