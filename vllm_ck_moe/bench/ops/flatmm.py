"""Contiguous and masked flatmm, beside DeepGEMM in fp8 and beside torch in 16 bits."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import ck_moe
from ck_moe.layout import round_up
from vllm_ck_moe.bench.ops.shapes import Flatmm
from vllm_ck_moe.bench.ops.trial import (
    BLOCK_FP8,
    ROW_BLOCK,
    Call,
    Contender,
    Copies,
    Sample,
    Stack,
    Trial,
    column_major,
    starts,
)

_ALIGNMENT = 128  # of a contiguous group's first row, on both sides
_LEAST_CAPACITY = 256


def contiguous(shape: Flatmm, device: torch.device) -> Trial:
    counts = torch.tensor(shape.rows.counts, device=device)
    padded = torch.tensor([round_up(count, _ALIGNMENT) for count in shape.rows.counts], device=device)
    owners = torch.repeat_interleave(padded)
    live = torch.arange(len(owners), device=device) - starts(padded)[owners] < counts[owners]
    group_ids = owners.where(live, -1).int()
    a, w = _operands(shape, 1, len(owners), device)
    sample = Sample.of(counts)
    checked = starts(padded)[sample.groups] + sample.rows
    values, scales = a.values[0], None if a.scales is None else a.scales[0]

    def pick(output: torch.Tensor) -> torch.Tensor:
        return output[checked]

    if a.scales is None:  # torch needs no padding between groups, so it gets none.
        packed, ends = values[live], counts.cumsum(0).int()
        calls = Copies(w.values).given_to(lambda matrices: torch._grouped_mm(packed, matrices.mT, ends))
        peer = Contender(calls, lambda output: output[sample.ranks])
    else:
        inputs = values, column_major(a.scales)[0]
        peer = Contender(_deep_gemm("m_grouped_fp8_gemm_nt_contiguous", inputs, w, group_ids), pick)
    ours = _ours(ck_moe.flatmm_contiguous, shape, values, scales, w, group_ids)
    return Trial(Contender(ours, pick), peer, _expected(a.exact(0, checked), w, sample))


def masked(shape: Flatmm, device: torch.device) -> Trial:
    counts = torch.tensor(shape.rows.counts, dtype=torch.int32, device=device)
    a, w = _operands(shape, len(counts), round_up(shape.rows.most, _LEAST_CAPACITY), device)
    sample = Sample.of(counts)
    if a.scales is None:  # torch is told the largest count, which in a server only the GPU knows.
        used = a.values[:, : max(shape.rows.counts)]
        peer = Copies(w.values).given_to(lambda matrices: torch.bmm(used, matrices.mT))
    else:
        inputs = a.values, column_major(a.scales)
        peer = _deep_gemm("fp8_m_grouped_gemm_nt_masked", inputs, w, counts, shape.rows.expected)
    ours = _ours(ck_moe.flatmm_masked, shape, a.values, a.scales, w, counts)
    expected = _expected(a.exact(sample.groups, sample.rows), w, sample)
    return Trial(Contender(ours, sample.from_groups), Contender(peer, sample.from_groups), expected)


def _operands(shape: Flatmm, groups: int, rows: int, device: torch.device) -> tuple[Stack, Stack]:
    a = Stack.random((groups, rows, shape.k), shape.dtype, ROW_BLOCK, device)
    return a, Stack.random((shape.rows.groups, shape.n, shape.k), shape.dtype, BLOCK_FP8.block, device)


def _expected(rows: torch.Tensor, w: Stack, sample: Sample) -> torch.Tensor:
    groups, lengths = (each.tolist() for each in sample.groups.unique_consecutive(return_counts=True))
    return torch.cat([part @ w.exact(group).T for group, part in zip(groups, rows.split(lengths), strict=True)])


def _ours(
    op: Callable[..., torch.Tensor],
    shape: Flatmm,
    a: torch.Tensor,
    a_scales: torch.Tensor | None,
    w: Stack,
    groups: torch.Tensor,
) -> Callable[[], Call]:
    def new_call() -> Call:
        weights = ck_moe.shuffle_weights(w.values, w.scales)
        return functools.partial(op, a, weights, groups, a_scales=a_scales, expected_rows=shape.rows.expected)

    return new_call


def _deep_gemm(op: str, a: tuple[torch.Tensor, torch.Tensor], w: Stack, *groups: Any) -> Callable[[], Call]:
    """Through vLLM's wrapper, whose first call turns on programmatic dependent launch."""

    def multiply(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        from vllm.utils import deep_gemm

        out = values.new_empty(*a[0].shape[:-1], values.shape[1], dtype=torch.bfloat16)
        getattr(deep_gemm, op)(a, (values, scales), out, *groups)
        return out

    assert w.scales is not None
    return Copies(w.values, w.scales).given_to(multiply)
