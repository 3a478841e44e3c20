"""The batched layer, beside vLLM's batched experts."""

import functools

import torch
import torch.nn.functional as F

import ck_moe
from vllm_ck_moe.bench.ops.shapes import Batched
from vllm_ck_moe.bench.ops.trial import (
    BLOCK_FP8,
    DTYPES,
    ROW_BLOCK,
    Call,
    Contender,
    Sample,
    Stack,
    Trial,
    column_major,
)
from vllm_ck_moe.bench.results import W8A8_ERROR
from vllm_ck_moe.bench.workload import Layer, PlainLayer, QuantizedLayer


def batched(shape: Batched, device: torch.device) -> Trial:
    layer: Layer
    if shape.dtype == "fp8":
        layer = QuantizedLayer.random(shape.layer, BLOCK_FP8, torch.bfloat16, device)
    else:
        layer = PlainLayer.random(shape.layer, DTYPES[shape.dtype], device)
    scheme = layer.scheme if isinstance(layer, QuantizedLayer) else None
    counts = torch.tensor(shape.rows.counts, dtype=torch.int32, device=device)
    x = Stack.random((len(counts), shape.capacity, shape.hidden), shape.dtype, ROW_BLOCK, device)
    x_scales = None if x.scales is None else column_major(x.scales)

    def ours() -> Call:
        experts = ck_moe.prepare_experts(layer.w13, layer.w2, scheme=scheme)
        return functools.partial(
            ck_moe.batched_experts, x.values, experts, counts, x_scales=x_scales, expected_rows=shape.rows.expected
        )

    def peer() -> Call:
        from vllm_ck_moe.bench.ops.batched_peer import StockExperts

        return functools.partial(StockExperts(layer, shape), x.values, x_scales, counts)

    sample = Sample.of(counts)
    # The layer routes to one expert and renormalizes, so these logits give that expert's plain output.
    expected = layer.answer(x.exact(sample.groups, sample.rows), F.one_hot(sample.groups, len(counts)))
    sides = Contender(ours, sample.from_groups), Contender(peer, sample.from_groups)
    return Trial(*sides, expected, W8A8_ERROR if scheme else None)
