"""The `ck_moe` key of a converted config.json: which tensors are shuffled, and what they stand for.

docs/format.md is the specification. Stored folders depend on every number here.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

KEY = "ck_moe"
VERSION = 1
PANEL_ROWS = 16
WIDEST_TILE = 32  # columns

# gpt-oss's loaders reshape their blocks before they look at them, so only a wrong size stops them.
_GUARD_BYTES = 8
_PARTS = ("gate", "up", "gate_up", "down")
_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")


def name_pattern(name: str) -> str:
    """A tensor's name with `*` for its layer and expert numbers."""
    return _NUMBER.sub("*", name)


@dataclass(frozen=True)
class Matrix:
    """One kind of converted tensor: an expert's matrix, or a stack of them.

    `shape` is the plain tensor's, and `transposed` says that it lies [in, out]. Nothing depends on the dtype, which
    can differ between layers.
    """

    pattern: str
    part: str
    shape: tuple[int, ...]
    transposed: bool = False
    packed: bool = False

    def __post_init__(self) -> None:
        sized = 2 <= len(self.shape) <= 4 and all(type(size) is int and size > 0 for size in self.shape)
        typed = isinstance(self.pattern, str) and type(self.transposed) is type(self.packed) is bool
        if not (sized and typed and self.part in _PARTS):
            raise ValueError(f"{self} is no expert matrix")
        if self.packed and (self.blocks or self.out_in[1] % 2):
            raise ValueError(f"12 bits need rows of even length, not {list(self.shape)}")

    @property
    def blocks(self) -> bool:
        """gpt-oss's [experts, rows, blocks, bytes], whose last two axes count as one."""
        return len(self.shape) == 4

    @property
    def stack(self) -> tuple[int, ...]:
        """(experts,), or () for one expert's matrix."""
        return self.shape[:1] if len(self.shape) > 2 else ()

    @cached_property
    def size(self) -> tuple[int, int]:
        """The rows and columns of one plain matrix, as it lies."""
        rows, *columns = self.shape[len(self.stack) :]
        return rows, math.prod(columns)

    @property
    def out_in(self) -> tuple[int, int]:
        """`size`, with the outputs first."""
        return self.size[::-1] if self.transposed else self.size

    @cached_property
    def tile_columns(self) -> int:
        return math.gcd(self.size[1], WIDEST_TILE)

    @cached_property
    def stored_shape(self) -> tuple[int, ...]:
        """[*stack, panels, elements of a panel]."""
        rows, columns = self.out_in if self.packed else self.size
        width = PANEL_ROWS * (columns // 2 * 3 + 1) if self.packed else PANEL_ROWS * columns
        return *self.stack, -(-rows // PANEL_ROWS), width + _GUARD_BYTES * self.blocks


@dataclass(frozen=True)
class Marker:
    """With `packed`, every one of the `matrices` is in 12 bits; without it, none is."""

    packed: bool
    matrices: tuple[Matrix, ...]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Marker | None:
        """None for an ordinary checkpoint. Raises ValueError for a newer format or a damaged marker."""
        if (marker := config.get(KEY)) is None:
            return None
        version = marker.get("version") if isinstance(marker, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError(f"the {KEY} key of config.json is damaged: it has no format version")
        if version > VERSION:
            raise ValueError(
                f"the checkpoint was converted to ck-moe format {version}, and this release reads formats up to "
                f"{VERSION}: upgrade vllm-ck-moe"
            )
        try:
            packed = marker["packed"]
            matrices = [Matrix(**each | {"shape": tuple(each["shape"])}, packed=packed) for each in marker["matrices"]]
            if not matrices:
                raise ValueError("it lists no matrices")
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the {KEY} key of config.json is damaged ({type(error).__name__}: {error})") from error
        return cls(packed, tuple(matrices))

    def as_json(self) -> dict[str, Any]:
        matrices = [asdict(matrix) | {"shape": list(matrix.shape)} for matrix in self.matrices]
        for matrix in matrices:
            del matrix["packed"]
        return {"version": VERSION, "packed": self.packed, "matrices": matrices}

    def classify(self, name: str, shape: Sequence[int]) -> Matrix | None:
        """What a tensor stands for, by its name in the checkpoint and its shape. None if it is plain."""
        return self._by_stored_form.get((name_pattern(name), tuple(shape)))

    @cached_property
    def _by_stored_form(self) -> dict[tuple[str, tuple[int, ...]], Matrix]:
        return {(matrix.pattern, matrix.stored_shape): matrix for matrix in self.matrices}
