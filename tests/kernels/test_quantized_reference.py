"""The quantized references against values worked out from the formats' definitions, and against other libraries."""

import pytest
import torch

from ck_moe import Quantized, reference
from tests.kernels.quantized_layers import QuantizedLayer, pack_nibbles


def test_4_bit_codes():
    values = torch.tensor([[[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]]], dtype=torch.uint8)

    def row(format, scale, zero=None):
        parts = (None if part is None else torch.tensor([[[part]]]) for part in (scale, zero))
        return reference.dequantize(Quantized(values, *parts), format, (1, 32), gated=False).flatten().tolist()

    assert row("mxfp4", 128) == [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
    assert row("int4", 2.0) == list(range(-16, 16, 2))
    assert row("int4", 1.0, zero=3) == list(range(-3, 13))


def test_blocks_start_afresh_in_each_half_and_the_last_may_be_partial():
    values, scales = torch.ones(1, 6, 3, dtype=torch.int8), torch.arange(1.0, 9).view(1, 4, 2)
    expected = [[1, 1, 2], [1, 1, 2], [3, 3, 4], [5, 5, 6], [5, 5, 6], [7, 7, 8]]
    assert reference.dequantize(Quantized(values, scales), "int8", (2, 2), gated=True)[0].tolist() == expected


def test_interleaved_rows_come_back_gate_first():
    values = torch.tensor([1, 2, 3, 4], dtype=torch.int8).view(1, 4, 1)
    for block, scales, expected in (
        ((1, None), [1, 10, 2, 20], [1, 6, 20, 80]),
        ((None, None), [1, 10], [1, 3, 20, 40]),
    ):
        quantized = Quantized(values, torch.tensor(scales).view(1, -1, 1))
        assert reference.dequantize(quantized, "int8", block, True, interleaved=True).flatten().tolist() == expected


def test_activations_round_to_even_with_a_scale_for_each_group():
    rows = torch.tensor([[127, 2.5, 3.5, 0, 0, 0, -254, 3]])
    assert reference.round_activations(rows, "int8", 3).tolist() == [[127, 2, 4, 0, 0, 0, -254, 4]]
    assert reference.round_activations(torch.tensor([[896.0, 34, 38]]), "fp8").tolist() == [[896, 32, 40]]


def test_smoothing_is_a_factor_on_the_weights_columns():
    layer = QuantizedLayer.random("cpu", "int8", smoothed=True)
    w13, w2 = (reference.dequantize(q, "int8", (1, None), False) * q.smoothing[:, None] for q in (layer.w13, layer.w2))
    x, weights, ids = layer.batch(3)
    expected = reference.fused_experts(x, w13, w2, layer.activation, weights, ids)
    torch.testing.assert_close(layer.expected(x, weights, ids), expected)


def test_mxfp4_as_transformers_reads_gpt_oss():
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    values = pack_nibbles(torch.randint(0, 16, (2, 6, 64)))
    scales = torch.randint(100, 150, (2, 6, 2), dtype=torch.uint8)
    expected = mxfp4.convert_moe_packed_tensors(values.unflatten(2, (2, 16)), scales).mT.cpu()
    assert torch.equal(reference.dequantize(Quantized(values, scales), "mxfp4", (1, 32), False), expected.double())
