"""Gets a list of problems to the GPU as kernel arguments, which a CUDA graph keeps; it would not keep host memory."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ck_moe.launch import launch
from ck_moe.primitives import start_next_kernel, wait_for_inputs

_FEW, _MOST = 64, 448  # numbers in one launch; its arguments may take 4 KiB
_PER_BLOCK = tl.constexpr(16)
# Triton compiles anew for an integer that is 1, a multiple of 16, or narrow. Sent as 2 * number + _DISGUISE, none is.
_DISGUISE = tl.constexpr(2**62 + 1)


def offset_from(base: torch.Tensor | None, tensor: torch.Tensor | None) -> int:
    """In elements. A kernel takes one tensor of each role, and finds the others from it."""
    return 0 if base is None or tensor is None else (tensor.data_ptr() - base.data_ptr()) // tensor.itemsize


def upload(rows: Sequence[Sequence[int]], device: torch.device) -> torch.Tensor:
    """An int64 matrix of numbers that are less than 2**60 in size."""
    disguise = _DISGUISE.value
    words = [2 * number + disguise for row in rows for number in row]
    table = torch.empty(len(words) + _MOST, dtype=torch.int64, device=device)
    for first in range(0, len(words), _MOST):
        batch = words[first : first + _MOST]
        batch += [disguise] * ((_FEW if len(batch) <= _FEW else _MOST) - len(batch))
        launch(_upload_kernel, (len(batch) // _PER_BLOCK.value,), device, table[first:], tuple(batch), num_warps=1)
    return table[: len(words)].view(len(rows), -1)


@triton.jit
def _upload_kernel(table: tl.tensor, words: tl.tuple) -> None:
    wait_for_inputs()
    start_next_kernel()
    for block in tl.static_range(len(words) // _PER_BLOCK):
        if tl.program_id(0) == block:  # arguments can be indexed only by constants
            for i in tl.static_range(block * _PER_BLOCK, (block + 1) * _PER_BLOCK):
                tl.store(table + i, words[i] - _DISGUISE >> 1)
