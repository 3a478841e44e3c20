"""The pre-shuffled weights of a grouped flatmm.

`values` is [groups, panels, N padded to 32, 128 bytes of K], zero past N and K, with its rows in `swap_digits` order:
`layout.py`'s layout, for 8-bit weights too, as their inputs come in plain order. 8-bit weights always have
`block_scales`, [groups, panels, padded N / 8], which are ones unless the caller gave some.
"""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ck_moe.launch import FLOATS
from ck_moe.layout import PANEL, ROW_GROUP, MatrixLayout, round_up
from ck_moe.packed import PackedLayout
from ck_moe.prepare import fill_in_pieces
from ck_moe.routing import MAX_EXPERTS
from ck_moe.weights import Layout

BLOCK = 128  # rows and columns under one block scale
_ENCODINGS = {torch.float8_e4m3fn: "fp8", torch.int8: "int8"}
_DTYPES = (torch.bfloat16, torch.float16, *_ENCODINGS)


@dataclass(frozen=True)
class FlatWeights:
    """Made by `shuffle_weights`."""

    values: torch.Tensor
    n: int
    k: int
    block_scales: torch.Tensor | None = None
    column_scales: torch.Tensor | None = None  # fp32 [groups, N]
    bias: torch.Tensor | None = None  # fp32 [groups, N]

    @property
    def groups(self) -> int:
        return self.values.shape[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype


@functools.cache
def flat_layout(n: int, k: int, dtype: torch.dtype) -> Layout:
    """How the MoE layer's device functions are to read `values`."""
    if dtype.itemsize == 2:
        return MatrixLayout(n, round_up(k, PANEL))
    rows = round_up(n, ROW_GROUP)  # the shuffle moves rows into the padding, which so needs scales
    return PackedLayout(rows, round_up(k, BLOCK), False, _ENCODINGS[dtype], BLOCK, BLOCK, torch.bfloat16, False)


@torch.no_grad()
def shuffle_weights(
    w: torch.Tensor, scales: torch.Tensor | None = None, bias: torch.Tensor | None = None
) -> FlatWeights:
    """Shuffle w [G, N, K], with scales [G], [G, N] or [G, N / 128, K / 128] and bias [G, N]. All may leave out G."""
    _check(w, scales, bias)
    if w.ndim == 2:
        w, scales, bias = w[None], None if scales is None else scales[None], None if bias is None else bias[None]
    groups, n, k = w.shape
    layout = flat_layout(n, k, w.dtype)

    def in_pairs(matrices: torch.Tensor) -> torch.Tensor:
        padded = F.pad(matrices.contiguous().view(torch.uint8), (0, (layout.depth - k) * w.itemsize))
        return padded.view(torch.int16)

    of_pairs = MatrixLayout(n, layout.depth * w.itemsize // 2)
    values = w.new_empty(groups, *of_pairs.shape, dtype=torch.int16)
    fill_in_pieces(values, lambda some: of_pairs.shuffle(in_pairs(w[some])))

    blocks = columns = None
    if scales is not None and scales.ndim < 3:
        columns = _own_copy(scales.reshape(groups, -1).expand(groups, n))
    if isinstance(layout, PackedLayout):
        ones = w.new_ones(groups, layout.row_blocks, layout.groups, dtype=torch.float32)
        blocks = layout.shuffle_scales(scales if scales is not None and columns is None else ones)
    return FlatWeights(values.view(w.dtype), n, k, blocks, columns, None if bias is None else _own_copy(bias))


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _check(w: torch.Tensor, scales: torch.Tensor | None, bias: torch.Tensor | None) -> None:
    if w.ndim not in (2, 3) or 0 in w.shape:
        raise ValueError(f"w must have shape [groups, N, K] or [N, K] with no size of 0, not {list(w.shape)}")
    if w.dtype not in _DTYPES:
        raise ValueError(f"w must be bfloat16, float16, float8_e4m3fn or int8, not {w.dtype}")
    *groups, n, k = w.shape
    if groups and groups[0] > MAX_EXPERTS:
        raise ValueError(f"w holds {groups[0]} groups; ck_moe takes at most {MAX_EXPERTS}")
    if round_up(n, ROW_GROUP) * round_up(k, BLOCK) >= 2**31:
        raise ValueError(f"a matrix of w must stay under 2**31 weights, not {n} x {k}")
    blocks = [[*groups, -(-n // BLOCK), -(-k // BLOCK)]] if w.itemsize == 1 else []
    check_floats("scales", scales, [groups, [*groups, n], *blocks], w.device)
    check_floats("bias", bias, [[*groups, n]], w.device)


def check_floats(name: str, tensor: torch.Tensor | None, shapes: list[list[int]], device: torch.device) -> None:
    """An optional argument, which may have any of `shapes`."""
    if tensor is None:
        return
    if not any(list(tensor.shape) == shape for shape in shapes):
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {list(tensor.shape)}")
    if tensor.dtype not in FLOATS:
        raise ValueError(f"{name} must be bfloat16, float16 or float32, not {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the weights are on {device}")
