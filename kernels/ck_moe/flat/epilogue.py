"""What follows a flatmm's product in all its forms: the optional inputs, their checks, and the device function."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ck_moe.flat.weights import BLOCK, FlatWeights, check_floats
from ck_moe.launch import FLOATS
from ck_moe.primitives import widen


class Extras(NamedTuple):
    """Contiguous tensors on the host side and pointers in a kernel. Each may be None."""

    row_scales: Any  # [rows]
    column_scales: Any  # [groups, N]
    bias: Any  # [groups, N]
    multiply: Any  # [rows, N]
    add: Any  # [rows, N]


def check_inputs(
    a: torch.Tensor,
    weights: FlatWeights,
    a_scales: torch.Tensor | None,
    multiply: torch.Tensor | None,
    add: torch.Tensor | None,
    index: str = "",
) -> None:
    """For a [..., K]. `index` follows each argument's name in an error."""
    if not isinstance(weights, FlatWeights):
        raise ValueError(f"weights{index} must come from shuffle_weights, and not be a {type(weights).__name__}")
    device, rows = weights.values.device, list(a.shape[:-1])
    if a.shape[-1] != weights.k:
        raise ValueError(f"a{index} must have the weights' {weights.k} columns, not shape {list(a.shape)}")
    if a.dtype != weights.dtype:
        raise ValueError(f"a{index} is {a.dtype}, but the weights are {weights.dtype}")
    if a.device != device:
        raise ValueError(f"a{index} is on {a.device}, but the weights are on {device}")
    blocks = [[*rows, -(-weights.k // BLOCK)]] if a.dtype.itemsize == 1 else []
    check_floats(f"a_scales{index}", a_scales, [rows, [*rows, 1], *blocks], device)
    check_floats(f"multiply{index}", multiply, [[*rows, weights.n]], device)
    check_floats(f"add{index}", add, [[*rows, weights.n]], device)


def split_scales(a: torch.Tensor, a_scales: torch.Tensor | None) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Checked scales, in fp32, as (one for each row, one for each row and panel)."""
    if a_scales is None:
        return None, None
    in_blocks = a_scales.ndim == a.ndim and a_scales.shape[-1] > 1
    return (None, a_scales.float()) if in_blocks else (a_scales.float(), None)


def result_dtype(inputs: torch.dtype, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is None:
        return inputs if inputs.itemsize == 2 else torch.bfloat16
    if out_dtype not in FLOATS:
        raise ValueError(f"out_dtype must be bfloat16, float16 or float32, not {out_dtype}")
    return out_dtype


@triton.jit
def finish_flat(
    product: tl.tensor,
    extras: Extras,
    group: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    n: tl.tensor,
) -> tl.tensor:
    """`row`, which is negative where there is none, and `column` come ready to broadcast. `inside` masks the column."""
    per_group = group.to(tl.int64) * n + column
    if extras.row_scales is not None:
        product *= tl.load(extras.row_scales + row, row >= 0, 0.0)
    if extras.column_scales is not None:
        product *= tl.load(extras.column_scales + per_group, inside, 0.0)
    if extras.bias is not None:
        product += tl.load(extras.bias + per_group, inside, 0.0)
    if extras.multiply is not None:
        product *= widen(tl.load(extras.multiply + row.to(tl.int64) * n + column, (row >= 0) & inside, 0.0))
    if extras.add is not None:
        product += widen(tl.load(extras.add + row.to(tl.int64) * n + column, (row >= 0) & inside, 0.0))
    return product
