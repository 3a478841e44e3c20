"""The twins of the grouped GEMMs on ordinary matrices."""

from collections.abc import Sequence

import torch


def grouped_gemm(a: Sequence[torch.Tensor], b: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [left.double() @ right.double() for left, right in zip(a, b, strict=True)]


def grouped_gemm_persistent(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, problems: torch.Tensor
) -> torch.Tensor:
    """A copy of `out` with the listed products in it."""
    left, right, result = (buffer.to(torch.float64, copy=True) for buffer in (a, b, out))
    for m, n, k, *places in problems.tolist():
        if m > 0 and n > 0:
            product = _matrix(left, m, max(k, 0), *places[:3]) @ _matrix(right, max(k, 0), n, *places[3:6])
            _matrix(result, m, n, *places[6:]).copy_(product)
    return result


def _matrix(buffer: torch.Tensor, rows: int, columns: int, offset: int, *strides: int) -> torch.Tensor:
    return buffer.as_strided((rows, columns), strides, offset)
