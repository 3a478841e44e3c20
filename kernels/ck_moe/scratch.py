"""Temporary buffers, cut from the caller's workspace or allocated one by one."""

import math

import torch

from ck_moe.layout import round_up

_ALIGNMENT = 256


class Scratch:
    """Buffers hold garbage. On the meta device nothing is allocated, and `used` gives the size to ask for."""

    def __init__(self, device: torch.device, workspace: torch.Tensor | None = None) -> None:
        if workspace is not None:
            if workspace.ndim != 1 or not workspace.is_contiguous() or workspace.data_ptr() % 16:
                raise ValueError("workspace must be a contiguous 1-D tensor on a 16-byte boundary")
            if workspace.device != device:
                raise ValueError(f"workspace is on {workspace.device}, but the inputs are on {device}")
        self._device = device
        self._bytes = None if workspace is None else workspace.view(torch.uint8)
        self.used = 0

    def take(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        start, size = self.used, math.prod(shape) * dtype.itemsize
        self.used += round_up(size, _ALIGNMENT)
        if self._bytes is None:
            return torch.empty(shape, dtype=dtype, device=self._device)
        if start + size > len(self._bytes):
            raise ValueError(f"workspace of {len(self._bytes)} bytes is too small; size it with workspace_bytes")
        return self._bytes[start : start + size].view(dtype).view(shape)
