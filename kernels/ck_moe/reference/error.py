"""How far a result is from its twin's, and how far it may be."""

from __future__ import annotations

from typing import NamedTuple

import torch


class RelativeError(NamedTuple):
    """Relative L2 error of a whole output and of its worst row."""

    overall: float
    worst_row: float

    def within(self, bound: RelativeError) -> bool:
        """False for NaN too."""
        return self.overall <= bound.overall and self.worst_row <= bound.worst_row


PROMISED_ERROR = RelativeError(overall=5e-3, worst_row=1e-2)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> RelativeError:
    """A row that should be zero has no error only when it is exactly zero."""
    tiny = torch.finfo(torch.float64).tiny
    gaps, sizes = (actual.double() - expected).norm(dim=-1), expected.norm(dim=-1)
    overall = gaps.norm() / sizes.norm().clamp(min=tiny)
    return RelativeError(overall.item(), (gaps / sizes.clamp(min=tiny)).max().item())
