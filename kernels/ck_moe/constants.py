"""Frozen dataclasses as constexpr arguments, so that a kernel takes a few records and not dozens of flags."""

import functools
from typing import Any

import triton.language as tl


class CompileTime:
    """Marks such a record. Triton keys its cache on the repr, so kernels may read fields but not properties."""


class _Constants(str):
    """Triton's compiler cannot use a bare Python number as a shape, so every attribute comes back as a constexpr.

    It is a str because Triton's compile hooks, which vLLM installs, write each constexpr as JSON. So no field of a
    record may share its name with a method of str.
    """

    _record: CompileTime
    cache_key: str

    def __new__(cls, record: CompileTime) -> "_Constants":
        self = super().__new__(cls, repr(record))
        self._record, self.cache_key = record, getattr(record, "cache_key", repr(record))
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._record, name)
        return tl.constexpr(as_constants(value) if isinstance(value, CompileTime) else value)


as_constants = functools.cache(_Constants)
