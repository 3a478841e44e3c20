"""Packs bf16 matrices into 12 bits, many at once: packing takes some 30 launches, and a model has 18,000 matrices."""

import itertools
from typing import NamedTuple

import torch

from ck_moe import twelve_bit
from ck_moe_weights import panels


class Rows(NamedTuple):
    """Rows to pack, on the device of their targets."""

    name: str
    weights: torch.Tensor  # bf16, or the uint8 panels of a checkpoint that is packed already
    shifts: torch.Tensor | None  # those of the whole rows, if `weights` holds only a part of each
    values_target: torch.Tensor
    shifts_target: torch.Tensor

    def in_parts(self, most_bytes: int) -> list["Rows"]:
        if self.weights.nbytes <= most_bytes:
            return [self]
        step = max(1, most_bytes // self.weights[0].nbytes)
        parts = (itertools.repeat(None) if tensor is None else tensor.split(step) for tensor in self[1:])
        return [Rows._make((self.name, *part)) for part in zip(*parts, strict=False)]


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
            _write(list(group))


def _kind(rows: Rows) -> tuple[int, int, bool]:
    return rows.weights.itemsize, rows.weights.shape[1], rows.shifts is None


def _write(group: list[Rows]) -> None:
    planes = _planes(torch.cat([rows.weights for rows in group]), group)
    counts = [len(rows.values_target) for rows in group]
    parts = twelve_bit.interleave(planes).flatten(0, -2).split(counts), planes.shifts.flatten(0, -2).split(counts)
    for rows, values, shifts in zip(group, *parts, strict=True):
        rows.values_target.copy_(values)
        rows.shifts_target.copy_(shifts)


def _planes(weights: torch.Tensor, group: list[Rows]) -> twelve_bit.Planes:
    if weights.dtype == torch.uint8:
        return panels.planes_of(weights)
    given = [rows.shifts for rows in group if rows.shifts is not None]
    try:
        return twelve_bit.split(weights, torch.cat(given).to(weights.device) if given else None)
    except ValueError:
        for rows in group:
            checked_shifts(rows.name, rows.weights)
        raise


# One for all layers, as a checkpoint's tensors come in any order, and each layer's remainder would add up.
BATCH = Batch()
