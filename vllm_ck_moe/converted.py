"""A converted checkpoint's matrix, standing in for the plain tensor while vLLM's loaders cut it.

Cuts and transposes only move a window, so a rank reads just its share, which is put in order on the GPU. Any other
use gets real plain values: no loader sees a tile. This is no tensor subclass, as dispatch would cost more than a
converted checkpoint saves.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from ck_moe.twelve_bit import Planes
from ck_moe_weights import panels
from ck_moe_weights.marker import PANEL_ROWS, WIDEST_TILE, Matrix


class Converted:
    """[..., rows, columns], or their transpose. The leading axes are those of `stored`."""

    def __init__(
        self, matrix: Matrix, stored: torch.Tensor, window: tuple[range, ...] | None = None, swapped: bool = False
    ) -> None:
        self._matrix, self._stored, self._swapped = matrix, stored, swapped
        self._window = window or tuple(map(range, matrix.size))  # in the order of `shape`
        self.shape = torch.Size((*stored.shape[:-2], *map(len, self._window)))

    def restore(self, device: torch.device | None = None) -> torch.Tensor:
        """The plain values, which may be strided."""
        plain = panels.restore(self._matrix, self._stored, *self._source_slices(), device=device)
        return plain.mT if self._swapped else plain

    @property
    def has_packed_rows(self) -> bool:
        return self._matrix.packed and self._swapped == self._matrix.transposed

    def planes(self, device: torch.device) -> Planes:
        """The 12-bit codes, if it `has_packed_rows`."""
        outputs, inputs = map(_as_slice, self._window)
        return panels.restore_planes(self._matrix, self._stored, outputs, inputs, device)

    def packed_panels(self) -> torch.Tensor | None:
        """The stored panels, if it `has_packed_rows` and holds just whole ones."""
        return self._panels() if len(self._window[1]) == self._matrix.out_in[1] else None

    def tiles(self) -> torch.Tensor | None:
        """The stored tiles, if they are just what a converted matrix of this shape would hold."""
        matrix, columns = self._matrix, self._window[1]
        if matrix.packed or matrix.blocks or self._swapped or (stored := self._panels()) is None:
            return None
        if len(columns) == matrix.size[1]:
            return stored
        # A matrix of the share's size might have wider tiles than this one, unless these are full.
        aligned = columns.start % WIDEST_TILE == columns.stop % WIDEST_TILE == 0
        whole_tiles = matrix.tile_columns == WIDEST_TILE and aligned
        return stored[..., PANEL_ROWS * columns.start : PANEL_ROWS * columns.stop] if whole_tiles else None

    def _panels(self) -> torch.Tensor | None:
        rows, stored = self._window[0], self._stored
        if rows.start % PANEL_ROWS or rows.stop % PANEL_ROWS:
            return None
        count = len(rows) // PANEL_ROWS
        return stored if count == stored.shape[-2] else stored.narrow(-2, rows.start // PANEL_ROWS, count)

    def _source_slices(self) -> tuple[slice, slice]:
        first, second = map(_as_slice, self._window)
        return (second, first) if self._swapped else (first, second)

    def _copy_to(self, target: torch.Tensor) -> None:
        if self._matrix.packed or target.shape != self.shape:
            target.copy_(self.restore(target.device))
            return
        tiles, rows, columns = panels.covering_tiles(
            self._matrix, self._stored, *self._source_slices(), device=target.device
        )
        target = target.mT if self._swapped else target
        if tiles.numel() == target.numel():
            target.view(tiles.shape).copy_(tiles)
        else:
            target.copy_(tiles.flatten(-2).flatten(-3, -2)[..., rows, columns])

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function.__name__ == "copy_" and isinstance(target := args[0], torch.Tensor) and len(args) > 1:
            source = args[1]
            stacked = source.ndim == 3 and target.shape == source.shape
            for part, matrix in zip(target, source, strict=True) if stacked else [(target, source)]:
                matrix._copy_to(part)  # one expert at a time, so that the copy on the GPU stays small
            return target
        args, kwargs = tree_map_only(cls, cls._plain, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _plain(self) -> torch.Tensor:
        return self.restore().contiguous()

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_") or not hasattr(torch.Tensor, name):  # a change in place would be lost
            raise AttributeError(f"a matrix of a converted checkpoint has no {name!r}")
        return getattr(self._plain(), name)

    # What follows is the part of torch.Tensor that loaders use and that needs no values.

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self._matrix.packed else self._stored.dtype

    @property
    def device(self) -> torch.device:
        return self._stored.device

    @property
    def is_cpu(self) -> bool:
        return self._stored.is_cpu

    def dim(self) -> int:
        return len(self.shape)

    ndim = property(dim)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.itemsize

    def is_contiguous(self) -> bool:
        return False

    def contiguous(self) -> "Converted":
        return self

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        device = args[0] if args and isinstance(args[0], torch.device) else kwargs.get("device")
        with _disable_current_modes():  # A layerwise reload would count a staging copy as weights that have loaded.
            return self.restore(device).contiguous().to(*args, **kwargs)

    def view(self, *args: Any) -> Any:
        viewed = torch.empty(self.shape, dtype=self.dtype, device="meta").view(*args)
        if viewed.shape != self.shape or (self._matrix.packed and viewed.dtype != self.dtype):
            return self._plain().view(*args)
        return self if viewed.dtype == self.dtype else self._over(self._stored.view(viewed.dtype))

    def _over(self, stored: torch.Tensor) -> "Converted":
        return Converted(self._matrix, stored, self._window, self._swapped)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind())

    def unsqueeze(self, dim: int) -> Any:
        return self._over(self._stored.unsqueeze(0)) if dim == 0 else self._plain().unsqueeze(dim)

    def unbind(self, dim: int = 0) -> tuple[Any, ...]:
        stacked = dim == 0 and self.ndim > 2
        return tuple(map(self._over, self._stored.unbind())) if stacked else self._plain().unbind(dim)

    def narrow(self, dim: int, start: int, length: int) -> Any:
        if not 0 <= start <= start + length <= self.shape[dim]:
            return self._plain().narrow(dim, start, length)
        if (axis := dim % self.ndim - self.ndim) < -2:
            return self._over(self._stored.narrow(axis, start, length))
        window = list(self._window)
        window[axis] = window[axis][start : start + length]
        return Converted(self._matrix, self._stored, tuple(window), self._swapped)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Any, ...]:
        size = self.shape[dim]
        step = -(-size // chunks)
        return tuple(self.narrow(dim, start, min(step, size - start)) for start in range(0, size, step))

    def __getitem__(self, index: Any) -> Any:
        picks_experts = type(index) is int or (isinstance(index, torch.Tensor) and index.ndim == 1)
        if picks_experts and self.ndim > 2:
            return self._over(self._stored[index])
        cuts = list(index) if isinstance(index, tuple) else [index]
        if len(cuts) > self.ndim or not all(cut is ... or (type(cut) is slice and cut.step is None) for cut in cuts):
            return self._plain()[index]
        if ... in cuts:
            at = cuts.index(...)
            cuts[at : at + 1] = [slice(None)] * (self.ndim - len(cuts) + 1)
        result = self
        for dim, cut in enumerate(cuts):
            kept = range(self.shape[dim])[cut]
            result = result.narrow(dim, kept.start, len(kept))
        return result

    @property
    def mT(self) -> "Converted":
        return Converted(self._matrix, self._stored, self._window[::-1], not self._swapped)

    def t(self) -> Any:
        return self.mT if self.ndim == 2 else self._plain().t()

    def transpose(self, first: int, second: int) -> Any:
        last_two = {first % self.ndim - self.ndim, second % self.ndim - self.ndim} == {-2, -1}
        return self.mT if last_two else self._plain().transpose(first, second)

    def permute(self, *dims: Any) -> Any:
        return self.mT if dims == (0, 2, 1) and self.ndim == 3 else self._plain().permute(*dims)


def _as_slice(span: range) -> slice:
    return slice(span.start, span.stop)
