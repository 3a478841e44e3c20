"""Frozen dataclasses as constexpr arguments, so that a kernel takes a few records and not dozens of flags."""

import functools
from typing import Any

import triton.language as tl


class CompileTime:
    """Marks such a record. Triton keys its cache on the repr, so kernels may read fields but not properties."""


class _Constants:
    """Triton's compiler cannot use a bare Python number as a shape, so every attribute comes back as a constexpr."""

    def __init__(self, record: CompileTime) -> None:
        self._record = record
        self.cache_key = getattr(record, "cache_key", repr(record))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._record, name)
        return tl.constexpr(as_constants(value) if isinstance(value, CompileTime) else value)

    def __repr__(self) -> str:
        return repr(self._record)


as_constants = functools.cache(_Constants)
