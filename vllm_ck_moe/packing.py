"""Packs bf16 matrices into 12 bits, many at once: packing takes some 30 launches, and a model has 18,000 matrices."""

import itertools
from typing import NamedTuple

import torch

from ck_moe import twelve_bit


class Rows(NamedTuple):
    """Rows to pack, on the device of their targets."""

    name: str
    weights: torch.Tensor
    shifts: torch.Tensor | None  # those of the whole rows, if `weights` holds only a part of each
    values_target: torch.Tensor
    shifts_target: torch.Tensor


def checked_shifts(name: str, weights: torch.Tensor) -> torch.Tensor:
    try:
        return twelve_bit.row_shifts(weights)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


class Batch:
    def __init__(self) -> None:
        self._waiting: list[Rows] = []
        self._bytes = 0

    def add(self, rows: Rows, most_bytes: int) -> None:
        if self._bytes + rows.weights.nbytes > most_bytes:
            self.flush()
        self._waiting.append(rows)
        self._bytes += rows.weights.nbytes

    def flush(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        for _, group in itertools.groupby(sorted(waiting, key=_kind), _kind):
            _pack(list(group))


def _kind(rows: Rows) -> tuple[int, bool]:
    return rows.weights.shape[1], rows.shifts is None


def _pack(group: list[Rows]) -> None:
    weights = torch.cat([rows.weights for rows in group])
    given = [rows.shifts for rows in group if rows.shifts is not None]
    try:
        planes = twelve_bit.split(weights, torch.cat(given).to(weights.device) if given else None)
    except ValueError:
        for rows in group:
            checked_shifts(rows.name, rows.weights)
        raise
    counts = [len(rows.weights) for rows in group]
    parts = twelve_bit.interleave(planes).split(counts), planes.shifts.split(counts)
    for rows, values, shifts in zip(group, *parts, strict=True):
        rows.values_target.copy_(values)
        rows.shifts_target.copy_(shifts)


# One for all layers, as a checkpoint's tensors come in any order, and each layer's remainder would add up.
BATCH = Batch()
