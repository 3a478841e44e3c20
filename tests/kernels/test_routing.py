import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ck_moe
from ck_moe import Routing, reference
from ck_moe.routing import FEW_ROWS
from tests.kernels.layers import ODD_COUNTS, assert_same_bits, examples, normal

SCORINGS = ["softmax", "sigmoid", "sqrtsoftplus"]


def check(logits, routing, padding=None):
    weights, ids = routing(logits, padding)
    expected_weights, expected_ids = reference.route(logits, routing, padding)
    torch.testing.assert_close(ids, expected_ids)
    torch.testing.assert_close(weights, expected_weights.float(), rtol=2e-5, atol=1e-30)
    return weights, ids


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize(
    ("biased", "options"),
    [
        (False, {}),
        (False, {"renormalize": False, "scale": 1.5, "num_groups": 8, "top_groups": 3}),
        (True, {"renormalize": False}),
        (True, {"scale": 2.5, "num_groups": 5, "top_groups": 2}),
    ],
    ids=["plain", "groups", "bias", "bias-and-groups"],
)
def test_matches_reference(device, scoring, biased, options):
    bias = normal(160, device=device, dtype=torch.float32, std=0.05) if biased else None
    check(normal(67, 160, device=device), Routing(6, scoring, bias=bias, **options))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_route_passes_on_every_argument(device, dtype):
    logits, bias = normal(9, 24, device=device, dtype=dtype), normal(24, device=device)
    padding = torch.arange(9, device=device) % 3 == 1
    options = {"scoring": "sigmoid", "renormalize": False, "bias": bias, "num_groups": 4, "top_groups": 2, "scale": 2.0}
    weights, ids = ck_moe.route(logits, 3, padding=padding, **options)
    expected_weights, expected_ids = check(logits, Routing(3, **options), padding)
    assert_same_bits(weights, expected_weights)
    assert_same_bits(ids, expected_ids)
    assert (ids[padding] == -1).all()
    assert (weights[padding] == 0).all()


@pytest.mark.parametrize(("experts", "top_k"), ODD_COUNTS)
def test_any_expert_count(device, experts, top_k):
    ascending = torch.arange(experts, device=device) / experts
    _, ids = check(torch.stack([ascending, ascending.flip(0)]), Routing(top_k))
    assert ids.tolist() == [list(range(experts - 1, experts - 1 - top_k, -1)), list(range(top_k))]


def test_ties_go_to_the_lowest_id(device):
    logits = torch.zeros(2, 160, device=device, dtype=torch.bfloat16)
    logits[1, [150, 99, 33]] = 1
    assert check(logits, Routing(6))[1].tolist() == [[0, 1, 2, 3, 4, 5], [33, 99, 150, 0, 1, 2]]


def test_tied_groups_go_to_the_lowest(device):
    logits = torch.zeros(1, 16, device=device)
    logits[0, [3, 7, 11, 15]] = 1
    assert check(logits, Routing(3, num_groups=4, top_groups=2))[1].tolist() == [[3, 7, 0]]


def test_negative_and_positive_zero_tie(device):
    logits = torch.full((1, 160), -1.0, device=device, dtype=torch.bfloat16)
    logits[0, :8] = torch.tensor([-0.0, 0.0] * 4)
    assert check(logits, Routing(6))[1].tolist() == [[0, 1, 2, 3, 4, 5]]


def test_dropped_groups_lose_to_negative_scores(device):
    bias = normal(160, device=device, dtype=torch.float32, std=0.05) - 5
    check(normal(5, 160, device=device), Routing(6, "sigmoid", bias=bias, scale=2.5, num_groups=5, top_groups=2))


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("grouped", [False, True], ids=["plain", "bias-and-groups"])
def test_rows_that_are_not_finite_get_distinct_ids_and_harm_no_other(device, scoring, grouped):
    bias = normal(128, device=device, dtype=torch.float32, std=0.05)
    routing = Routing(8, scoring, bias=bias, num_groups=8, top_groups=4) if grouped else Routing(8, scoring)
    clean = normal(5, 128, device=device)
    dirty = clean.clone()
    dirty[1], dirty[2], dirty[3], dirty[4, ::2] = math.nan, math.inf, -math.inf, -math.nan
    weights, ids = routing(dirty)
    for row in ids.tolist():
        assert len(set(row)) == 8
        assert set(row) <= set(range(128))
    clean_weights, clean_ids = routing(clean)
    assert_same_bits(weights[0], clean_weights[0])
    assert_same_bits(ids[0], clean_ids[0])


def test_softmax_takes_huge_and_masked_logits(device):
    logits = normal(3, 160, device=device)
    logits[0] *= 3
    logits[0] += 200
    logits[1] -= 200
    logits[2, 10:] = -math.inf
    check(logits, Routing(6))


@pytest.mark.parametrize("offset", [-40.0, -12.0, 30.0, 200.0])
def test_sqrt_softplus_keeps_its_precision_in_both_tails(device, offset):
    logits = offset + torch.arange(8, device=device)[None] / 2
    check(logits, Routing(2, "sqrtsoftplus", renormalize=False))


def test_rows_with_a_wider_stride(device):
    logits = torch.full((3, 64), 100.0, device=device)[:, :60].zero_()
    for row in range(3):
        logits[row, 10 * row + 5] = 9
    weights, ids = ck_moe.route(logits, 1, renormalize=False)
    assert ids.tolist() == [[5], [15], [25]]
    assert_same_bits(weights, ck_moe.route(logits.contiguous(), 1, renormalize=False)[0])


def test_sigmoids_that_underflow_renormalise_to_zero(device):
    logits = torch.tensor([[-200.0] * 8, [-20.0] * 8], device=device)
    bias = torch.tensor([0.0] * 6 + [1, 2], device=device)
    weights, ids = ck_moe.route(logits, 2, "sigmoid", bias=bias)
    assert ids.tolist() == [[7, 6], [7, 6]]
    assert weights[0].tolist() == [0, 0]
    assert weights[1].tolist() == pytest.approx([0.5, 0.5], rel=1e-5)


def test_selection_bias_keeps_fp32_precision(device):
    bias = 7 + 0.001 * torch.arange(8, device=device)
    original = bias.clone()
    weights, ids = ck_moe.route(torch.zeros(1, 8, device=device, dtype=torch.bfloat16), 2, "sigmoid", bias=bias)
    assert ids.tolist() == [[7, 6]]
    assert weights[0].tolist() == pytest.approx([0.5, 0.5], rel=1e-5)
    assert_same_bits(bias, original)


@pytest.mark.parametrize("experts", [160, 896])
def test_many_rows_route_as_few_do(device, experts):
    routing = Routing(6, "sigmoid", bias=normal(experts, device=device, std=0.05), num_groups=8, top_groups=3)
    check(normal(FEW_ROWS + 3, experts, device=device), routing)


def test_no_tokens(device):
    weights, ids = ck_moe.route(torch.empty(0, 8, device=device), 2)
    assert (weights.shape, weights.dtype, ids.shape, ids.dtype) == ((0, 2), torch.float32, (0, 2), torch.int32)


@examples(12)
@given(st.data())
def test_random_rules_match_reference(device, data):
    groups, size = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 70))
    top_groups = data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, min(ck_moe.MAX_TOP_K, top_groups * size)))
    torch.manual_seed(data.draw(st.integers(0, 999)))
    bias = normal(groups * size, device=device, dtype=torch.float32, std=0.1) if data.draw(st.booleans()) else None
    routing = Routing(top_k, data.draw(st.sampled_from(SCORINGS)), data.draw(st.booleans()), bias, groups, top_groups)
    check(normal(data.draw(st.integers(1, 70)), groups * size, device=device), routing)
