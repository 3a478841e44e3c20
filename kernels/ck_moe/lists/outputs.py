"""The results of a list of GEMMs share one buffer, so that a call allocates once and its launches write one tensor."""

import itertools
from collections.abc import Sequence

import torch

from ck_moe.layout import round_up

_ALIGNMENT = 128  # elements; CUDA wants 128 bytes for a swizzled TMA load


def output_starts(shapes: Sequence[tuple[int, int]]) -> list[int]:
    """And last, the buffer's length."""
    return [0, *itertools.accumulate(round_up(m * n, _ALIGNMENT) for m, n in shapes)]


def allocate_outputs(
    shapes: Sequence[tuple[int, int]], dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The buffer, and a contiguous matrix in it for each shape."""
    *starts, length = output_starts(shapes)
    buffer = torch.empty(length, dtype=dtype, device=device)
    return buffer, [buffer.as_strided((m, n), (n, 1), start) for (m, n), start in zip(shapes, starts, strict=True)]
