"""A softmax over any axes of strided tensors, restated as rows: the kept axes count them, the reduced axes span one."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Axes(NamedTuple):
    """Innermost first, and never empty."""

    sizes: tuple[int, ...]
    x_strides: tuple[int, ...]
    out_strides: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_contiguous_inside(self) -> bool:
        return self.x_strides[0] == self.out_strides[0] == 1

    @property
    def nearest(self) -> float:
        """The distance in x between neighbours. An axis that goes nowhere has none."""
        return self.x_strides[0] or math.inf


def _merged(axes: Iterable[tuple[int, int, int]]) -> Axes:
    """As few axes as describe the same elements: each one more costs the kernel a division."""
    merged: list[tuple[int, int, int]] = []
    for size, x_stride, out_stride in sorted(axes, key=lambda axis: (axis[1] or math.inf, axis[2])):
        if merged and (x_stride, out_stride) == (merged[-1][0] * merged[-1][1], merged[-1][0] * merged[-1][2]):
            merged[-1] = (merged[-1][0] * size, *merged[-1][1:])
        elif size > 1:
            merged.append((size, x_stride, out_stride))
    return Axes(*zip(*merged or [(1, 0, 0)], strict=True))


class Rows(NamedTuple):
    kept: Axes
    reduced: Axes

    @classmethod
    def of(
        cls, shape: Sequence[int], x_strides: Sequence[int], out_strides: Sequence[int], dims: Sequence[int]
    ) -> "Rows":
        axes = list(zip(shape, x_strides, out_strides, strict=True))
        return cls(_merged(axis for dim, axis in enumerate(axes) if dim not in dims), _merged(axes[d] for d in dims))

    @property
    def interleaved(self) -> bool:
        """Whether neighbours in memory belong to different rows, as in a softmax over a leading axis."""
        return self.kept.nearest < self.reduced.nearest

    def vector(self, widest: int) -> int:
        """How many neighbours, up to `widest`, can always be moved as one aligned piece of both tensors."""
        inner, outer = (self.kept, self.reduced) if self.interleaved else (self.reduced, self.kept)
        if not inner.is_contiguous_inside:
            return 1
        strides = *inner.x_strides[1:], *inner.out_strides[1:], *outer.x_strides, *outer.out_strides
        return math.gcd(widest, inner.sizes[0], *strides)

    def misaligned_alike(self, vector: int) -> bool:
        """Whether each row is one run, which starts at the same place within a vector in both tensors."""
        one_run = len(self.reduced.sizes) == 1 and self.reduced.is_contiguous_inside
        strides = zip(self.kept.x_strides, self.kept.out_strides, strict=True)
        return one_run and all((x_stride - out_stride) % vector == 0 for x_stride, out_stride in strides)
