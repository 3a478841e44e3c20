"""Lists of GEMMs of any sizes, beside a loop of torch's."""

import functools
from collections.abc import Callable, Sequence

import torch

import ck_moe
from vllm_ck_moe.bench.ops.shapes import Gemms
from vllm_ck_moe.bench.ops.trial import DTYPES, Call, Contender, Copies, Trial
from vllm_ck_moe.bench.workload import normal, spread

_CHECKED_ROWS, _CHECKED_COLUMNS = 8, 64  # of each group

Matrices = Sequence[torch.Tensor]


def grouped_gemm(shape: Gemms, device: torch.device) -> Trial:
    def ours(a: Matrices, b: Matrices) -> Call:
        return _persistent(shape, a, b) if shape.persistent else functools.partial(ck_moe.grouped_gemm, a, b)

    return _trial(shape, device, ours)


def _persistent(shape: Gemms, a: Matrices, b: Matrices) -> Call:
    out: Matrices = [a[0].new_empty(m, n, dtype=torch.bfloat16) for m, n, _ in shape.sizes]
    (a_buffer, a), (b_buffer, b), (out_buffer, out) = (_in_one_buffer(matrices) for matrices in (a, b, out))
    rows = [
        [*sizes, *(number for matrix in matrices for number in (matrix.storage_offset(), *matrix.stride()))]
        for sizes, *matrices in zip(shape.sizes, a, b, out, strict=True)
    ]
    problems = torch.tensor(rows, device=out_buffer.device)
    m, n, _ = (sum(sizes) // len(sizes) for sizes in zip(*shape.sizes, strict=True))
    column_major = shape.layout[0] == "c", shape.layout[1] == "c"

    def call() -> Matrices:
        buffers = a_buffer, b_buffer, out_buffer
        ck_moe.grouped_gemm_persistent(*buffers, problems, column_major=column_major, expected_shape=(m, n))
        return out

    return call


def _in_one_buffer(matrices: Matrices) -> tuple[torch.Tensor, Matrices]:
    """The buffer, and each matrix's copy in it, with the same strides."""
    sizes = [matrix.numel() for matrix in matrices]
    buffer = matrices[0].new_empty(sum(sizes))
    parts = zip(buffer.split(sizes), matrices, strict=True)
    return buffer, [part.as_strided(matrix.shape, matrix.stride()).copy_(matrix) for part, matrix in parts]


def flatmm_list(shape: Gemms, device: torch.device) -> Trial:
    def ours(a: Matrices, b: Matrices) -> Call:
        return functools.partial(ck_moe.flatmm_list, a, [ck_moe.shuffle_weights(matrix.T) for matrix in b])

    return _trial(shape, device, ours)


def _trial(shape: Gemms, device: torch.device, ours: Callable[[Matrices, Matrices], Call]) -> Trial:
    def draw(rows: int, columns: int, major: str) -> torch.Tensor:
        if major == "c":
            return draw(columns, rows, "r").T
        return normal(rows, columns, dtype=torch.float32, device=device).to(DTYPES[shape.dtype])

    a = [draw(m, k, shape.layout[0]) for m, _, k in shape.sizes]
    b = [draw(k, n, shape.layout[1]) for _, n, k in shape.sizes]
    checked = [(spread(m, _CHECKED_ROWS, device), spread(n, _CHECKED_COLUMNS, device)) for m, n, _ in shape.sizes]

    def sample(outputs: Matrices) -> torch.Tensor:
        return torch.cat([out[rows[:, None], columns] for out, (rows, columns) in zip(outputs, checked, strict=True)])

    a_copies, b_copies = Copies(*a), Copies(*b)

    def contender(side: Callable[[Matrices, Matrices], Call]) -> Contender:
        calls = map(side, a_copies.each(), b_copies.each())
        return Contender(lambda: next(calls), sample)

    expected = [x[rows].double() @ y[:, columns].double() for x, y, (rows, columns) in zip(a, b, checked, strict=True)]
    return Trial(contender(ours), contender(_torch_loop), torch.cat(expected))


def _torch_loop(a: Matrices, b: Matrices) -> Call:
    multiply: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = torch.matmul
    if a[0].dtype == torch.float8_e4m3fn:
        one = torch.ones((), device=a[0].device)
        multiply = functools.partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
    return lambda: list(map(multiply, a, b))
