"""Softmax beside torch's, and smooth-quant beside a multiply and vLLM's quantizer."""

import functools
from collections.abc import Sequence

import torch

import ck_moe
from vllm_ck_moe.bench.ops.shapes import SmoothQuant, Softmax
from vllm_ck_moe.bench.ops.sort import random_ids
from vllm_ck_moe.bench.ops.trial import DTYPES, Contender, Copies, Trial
from vllm_ck_moe.bench.results import STOCK_ERROR
from vllm_ck_moe.bench.workload import CHECKED_ROWS, normal, spread


def softmax(shape: Softmax, device: torch.device) -> Trial:
    x, dims = normal(*shape.sizes, dtype=DTYPES[shape.dtype], device=device), shape.dims

    def sample(tensor: torch.Tensor) -> torch.Tensor:
        rows = tensor.movedim(dims, _last(dims)).flatten(-len(dims)).flatten(0, -2)
        return rows[spread(len(rows), min(len(rows), CHECKED_ROWS), device)]

    copies = Copies(x)
    ours = copies.given_to(lambda copy: ck_moe.softmax(copy, dims))
    peer = copies.given_to(functools.partial(_torch_softmax, dims=dims))
    return Trial(Contender(ours, sample), Contender(peer, sample), sample(x).double().softmax(-1))


def _last(dims: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(range(-len(dims), 0))


def _torch_softmax(x: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    """torch takes one axis, so several are gathered into one. The result is a view, and is not copied back."""
    if len(dims) == 1:
        return x.softmax(dims[0])
    moved = x.movedim(dims, _last(dims))
    return moved.flatten(-len(dims)).softmax(-1).view(moved.shape).movedim(_last(dims), dims)


def smooth_quant(shape: SmoothQuant, device: torch.device) -> Trial:
    x = normal(shape.tokens, shape.hidden, dtype=DTYPES[shape.dtype], device=device)
    smoothing = x.new_empty((shape.experts, shape.hidden) if shape.experts else shape.hidden).uniform_(0.5, 1.5)
    ids = random_ids(shape.tokens, shape.top_k, shape.experts, device) if shape.experts else None
    tokens = spread(shape.tokens, min(shape.tokens, CHECKED_ROWS), device)

    def peer(x: torch.Tensor, smoothing: torch.Tensor) -> Sequence[torch.Tensor]:
        from vllm._custom_ops import scaled_int8_quant

        return scaled_int8_quant(_smoothed(x, smoothing, ids))

    def sample(output: Sequence[torch.Tensor]) -> torch.Tensor:
        codes, scales = (part.reshape(shape.tokens, shape.top_k, -1)[tokens] for part in output[:2])
        return codes * scales

    copies = Copies(x, smoothing)
    ours = copies.given_to(functools.partial(ck_moe.smooth_quant, ids=ids))
    expected = _smoothed(x[tokens].double(), smoothing.double(), None if ids is None else ids[tokens])
    sides = Contender(ours, sample), Contender(copies.given_to(peer), sample)
    return Trial(*sides, expected.view(len(tokens), shape.top_k, -1), STOCK_ERROR)  # int8 rounds a row by about 1%.


def _smoothed(x: torch.Tensor, smoothing: torch.Tensor, ids: torch.Tensor | None) -> torch.Tensor:
    return x * smoothing if ids is None else x[:, None] * smoothing[ids]
