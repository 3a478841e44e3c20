"""The gate's GEMM against float64."""

import pytest
import torch

from ck_moe.gate import GATE_TOKENS, GatePlan, choose_gate_plan, gate_logits
from tests.kernels.layers import assert_accurate, assert_same_bits, normal
from tests.kernels.offline import H100


@pytest.mark.parametrize("tokens", [1, 3, 7, 16])
@pytest.mark.parametrize(("experts", "hidden"), [(1, 8), (13, 1100), (8, 2048), (5, 77)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sums_are_in_fp32_and_rounded_once(device, tokens, experts, hidden, dtype):
    shapes = (tokens, hidden), (experts, hidden), (experts,)
    x, weight, bias = (normal(*shape, device=device, dtype=dtype) for shape in shapes)
    wide = gate_logits(x, weight, bias, torch.float32)
    assert_accurate(wide, x.double() @ weight.double().T + bias.double())
    assert_same_bits(gate_logits(x, weight, bias), wide.to(dtype))


@pytest.mark.parametrize("tokens", [1, 3, 15])
def test_an_h100s_plans_are_exact_on_integers(device, tokens):
    x, weight = (normal(rows, 7168, device=device, std=4).round() for rows in (tokens, 9))
    plan = choose_gate_plan(tokens, 256, 7168, H100.processors)
    assert_same_bits(gate_logits(x, weight, dtype=torch.float32, plan=plan), (x.double() @ weight.double().T).float())


@pytest.mark.parametrize("row", [1, 6])
def test_a_row_of_nan_harms_no_other(device, row):
    x, weight, plan = normal(7, 200, device=device), normal(6, 200, device=device), GatePlan(4, 4, 4)
    clean, others = gate_logits(x, weight, plan=plan), torch.arange(7, device=device) != row
    x[row] = torch.nan
    logits = gate_logits(x, weight, plan=plan)
    assert logits[row].isnan().all()
    assert_same_bits(logits[others], clean[others])


def test_strided_and_empty_inputs(device):
    x, weight = normal(3, 129, device=device)[:, 1:], normal(128, 4, device=device).T
    assert_same_bits(gate_logits(x, weight), gate_logits(x.contiguous(), weight.contiguous()))
    assert gate_logits(x[:0], weight).shape == (0, 4)


@pytest.mark.parametrize(("experts", "hidden"), [(8, 4096), (128, 2048), (256, 7168), (1024, 512)])
def test_the_listed_counts_have_every_plan(experts, hidden):
    def plans(counts):
        return {choose_gate_plan(tokens, experts, hidden, H100.processors) for tokens in counts}

    assert plans(range(1, 17)) == plans(GATE_TOKENS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(17, 8)}, "at most 16 tokens"),
        ({"x": torch.zeros(2, 9)}, r"\[T, H\] and \[E, H\]"),
        ({"weight": torch.zeros(4, 8)}, "both be bfloat16 or float16"),
        ({"bias": torch.zeros(5)}, r"bias must be floats of shape \[4\]"),
        ({"bias": torch.zeros(4, device="meta")}, "bias on meta"),
        ({"dtype": torch.int32}, "dtype must be"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        gate_logits(**{"x": torch.zeros(2, 8).half(), "weight": torch.zeros(4, 8).half()} | change)
