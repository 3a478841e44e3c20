"""Temporary buffers, cut from the caller's workspace or allocated one by one."""

import math

import torch

from ck_moe.layout import round_up

_ALIGNMENT = 256


class Scratch:
    """Buffers hold garbage. On the meta device nothing is allocated, and `used` gives the size to ask for."""

    def __init__(self, device: torch.device, workspace: torch.Tensor | None = None) -> None:
        self._device = device
        self._bytes = None if workspace is None else workspace.view(torch.uint8)
        self.used = 0

    def take(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        start, size = self.used, math.prod(shape) * dtype.itemsize
        self.used += round_up(size, _ALIGNMENT)
        if self._bytes is None:
            return torch.empty(shape, dtype=dtype, device=self._device)
        return self._bytes[start : start + size].view(dtype).view(shape)
