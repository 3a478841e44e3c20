"""Grouped GEMMs on ordinary matrices: given as tensors, or by a problem list on the GPU."""

import math
from collections.abc import Sequence

import torch

from ck_moe.flat.epilogue import result_dtype
from ck_moe.launch import FLOATS
from ck_moe.lists.launches import run_listed, run_matrices
from ck_moe.lists.outputs import allocate_outputs, output_starts
from ck_moe.lists.plans import FIELDS
from ck_moe.opaque import opaque

_INPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float8_e4m3fn)
_LARGEST_SIZE = 2**30
_LARGEST_SPLIT = 1024


def grouped_gemm(
    a: Sequence[torch.Tensor],
    b: Sequence[torch.Tensor],
    *,
    out_dtype: torch.dtype | None = None,
    split_k: int | None = None,
) -> list[torch.Tensor]:
    """`a[i] @ b[i]` for each [M, K] and [K, N], with any sizes and strides, summed in fp32.

    The results are contiguous views of one buffer, by default in the inputs' dtype, or bf16 for fp8. `split_k` cuts K
    into that many parts, which are added in order; by default it is chosen from the sizes.
    """
    _check_matrices(a, b)
    _check_split(1 if split_k is None else split_k)
    if len(a) == 0:
        return []
    buffer, outs = allocate_outputs(_shapes(a, b), result_dtype(a[0].dtype, out_dtype), a[0].device)
    _grouped_gemm(list(a), list(b), buffer, split_k)
    return outs


def grouped_gemm_persistent(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    problems: torch.Tensor,
    *,
    column_major: tuple[bool, bool] = (False, False),
    expected_shape: tuple[int, int] | None = None,
    split_k: int = 1,
) -> torch.Tensor:
    """The GEMMs that `problems` lists, on matrices that lie in the contiguous buffers `a`, `b` and `out`.

    `problems` is int64 [G, 12] and is read only on the GPU. A row holds M, N and K, and then for each of the three
    buffers a matrix's offset, row stride and column stride, in elements. Nothing checks that these stay in bounds.
    `column_major` (of a and b) and `expected_shape` (a usual M and N) pick the kernel; any list gives right results.
    """
    _check_operand("a", a, "a", a)
    _check_operand("b", b, "a", a)
    _check_buffers(a, b, out, problems)
    _check_split(split_k)
    if len(column_major) != 2:
        raise ValueError(f"column_major must be a flag for each of a and b, not {column_major}")
    if expected_shape is not None and (len(expected_shape) != 2 or min(expected_shape) < 0):
        raise ValueError(f"expected_shape must be an M and an N, not {expected_shape}")
    shape = None if expected_shape is None else list(expected_shape)
    _grouped_gemm_persistent(a, b, out, problems, bool(column_major[0]), bool(column_major[1]), shape, split_k)
    return out


@opaque("out")
def _grouped_gemm(a: list[torch.Tensor], b: list[torch.Tensor], out: torch.Tensor, split_k: int | None) -> None:
    run_matrices(a, b, out, output_starts(_shapes(a, b))[:-1], split_k)


@opaque("out")
def _grouped_gemm_persistent(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    problems: torch.Tensor,
    a_transposed: bool,
    b_transposed: bool,
    expected_shape: list[int] | None,
    split_k: int,
) -> None:
    if len(problems) and out.numel():
        m, n = expected_shape or [math.isqrt(out.numel() // len(problems))] * 2
        run_listed(a, b, out, problems.contiguous(), (a_transposed, b_transposed), (m, n, 0), split_k)


def _shapes(a: Sequence[torch.Tensor], b: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(left.shape[0], right.shape[1]) for left, right in zip(a, b, strict=True)]


def _check_operand(name: str, tensor: torch.Tensor, first_name: str, first: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in _INPUT_DTYPES:
        raise ValueError(f"{name} must be bfloat16, float16 or float8_e4m3fn, not {tensor.dtype}")
    if tensor.dtype != first.dtype:
        raise ValueError(f"{name} is {tensor.dtype}, but {first_name} is {first.dtype}")
    if tensor.device != first.device:
        raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")


def _check_matrices(a: Sequence[torch.Tensor], b: Sequence[torch.Tensor]) -> None:
    if len(a) != len(b):
        raise ValueError(f"b must have a matrix for each of the {len(a)} in a, not {len(b)}")
    for i, (left, right) in enumerate(zip(a, b, strict=True)):
        for name, matrix in ((f"a[{i}]", left), (f"b[{i}]", right)):
            _check_operand(name, matrix, "a[0]", a[0])
            if matrix.dim() != 2 or matrix.shape[0] > _LARGEST_SIZE or matrix.shape[1] > _LARGEST_SIZE:
                raise ValueError(f"{name} must be a matrix with sides of at most 2**30, not {list(matrix.shape)}")
        if left.shape[1] != right.shape[0]:
            raise ValueError(
                f"b[{i}] must have a row for each of the {left.shape[1]} columns of a[{i}], not {len(right)}"
            )


def _check_buffers(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, problems: torch.Tensor) -> None:
    for name, tensor in (("out", out), ("problems", problems)):
        if not isinstance(tensor, torch.Tensor) or tensor.device != a.device:
            raise ValueError(f"{name} must be a tensor on {a.device}, as a is")
    for name, buffer in (("a", a), ("b", b), ("out", out)):
        if not buffer.is_contiguous():
            raise ValueError(f"{name} must be contiguous: the problem list gives the strides of the matrices in it")
    if out.dtype not in FLOATS:
        raise ValueError(f"out must be bfloat16, float16 or float32, not {out.dtype}")
    if problems.dtype != torch.int64 or problems.dim() != 2 or problems.shape[1] != FIELDS:
        raise ValueError(f"problems must be int64 [G, {FIELDS}], not {problems.dtype} {list(problems.shape)}")


def _check_split(split_k: int) -> None:
    if not isinstance(split_k, int) or not 1 <= split_k <= _LARGEST_SPLIT:
        raise ValueError(f"split_k must be a whole number from 1 to {_LARGEST_SPLIT}, not {split_k}")
