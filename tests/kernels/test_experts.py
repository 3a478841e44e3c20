"""Accuracy of the expert paths over sizes, dtypes and options."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ck_moe
from ck_moe import Routing, reference
from tests.kernels import plans
from tests.kernels.layers import ODD_COUNTS, Layer, around_switches, assert_accurate, assert_same_bits, examples, normal


def test_the_documented_calls(device):
    layer = Layer.random(device)
    x, logits = layer.input(7), normal(7, 8, device=device)
    weights, ids = ck_moe.route(
        logits, 2, scoring="softmax", renormalize=True, bias=None, num_groups=1, top_groups=1, scale=1.0
    )
    experts = ck_moe.prepare_experts(layer.w13, layer.w2, activation="silu")
    out = ck_moe.fused_experts(x, experts, weights, ids, expert_map=None)
    assert_accurate(out, layer.expected(x, *reference.route(logits, Routing(2))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_token_count_of_one_tile(device, plan, dtype):
    layer = Layer.random(device, dtype=dtype)
    for tokens in (1, 3, 4, 5, 16):
        layer.check(*layer.batch(tokens), plan=plan)


@pytest.mark.parametrize("plan", [plans.ONE_KERNEL, plans.GROUPED], ids=["one-kernel", "grouped"])
def test_fp32_is_not_rounded_on_the_way(device, plan):
    layer = Layer.random(device, dtype=torch.float32)
    layer.check(*layer.batch(9), plan=plan)


@pytest.mark.parametrize(
    ("plan", "tokens"), [(plans.ONE_KERNEL_UNSLICED, 64), (plans.GROUPED_WIDE, 600)], ids=["one-kernel", "grouped"]
)
def test_wide_token_tiles(device, plan, tokens):
    layer = Layer.random(device)
    layer.check(*layer.batch(tokens), plan=plan)


@pytest.mark.parametrize(("hidden", "intermediate"), [(96, 176), (2688, 80), (2880, 232), (128, 704), (224, 2880)])
def test_sizes_that_no_tile_divides(device, plan, hidden, intermediate):
    layer = Layer.random(device, 2, hidden, intermediate, activation="swigluoai", bias=True)
    layer.check(*layer.batch(3), plan=plan)


@pytest.mark.parametrize(("hidden", "intermediate"), [(80, 88), (176, 224)])
def test_hidden_sizes_that_leave_part_of_a_row_group(device, grouped_plan, hidden, intermediate):
    layer = Layer.random(device, 2, hidden, intermediate, bias=True)
    layer.check(*layer.batch(3), plan=grouped_plan)


@pytest.mark.parametrize(("hidden", "intermediate"), [(80, 88), (75, 361)])
def test_the_library_finds_a_plan_for_sizes_that_the_hopper_kernels_refuse(device, hidden, intermediate):
    layer = Layer.random(device, 2, hidden, intermediate, bias=True)
    for tokens in (1, 70):
        layer.check(*layer.batch(tokens))


def test_gate_only_with_odd_sizes_and_biases(device, plan):
    layer = Layer.random(device, 3, 160, 176, activation="gelu_no_mul", bias=True)
    layer.check(*layer.batch(6), plan=plan)


@pytest.mark.parametrize("missing", ["w13_bias", "w2_bias"])
def test_one_bias_alone(device, plan, missing):
    layer = Layer.random(device, bias=True)
    setattr(layer, missing, None)
    layer.check(*layer.batch(5), plan=plan)


def test_weight_on_the_input(device, plan):
    layer = Layer.random(device, bias=True)
    layer.check(*layer.batch(5), plan=plan, weight_on_input=True)


def test_int64_ids_and_16_bit_weights(device, plan):
    layer = Layer.random(device)
    x, weights, ids = layer.batch(5)
    layer.check(x, weights.bfloat16(), ids.long(), plan=plan)


def test_ranks_of_an_expert_map_sum_to_the_whole_layer(device, plan):
    whole = Layer.random(device)
    for tokens in (1, 9):
        x, weights, ids = whole.batch(tokens)
        total = 0
        for owned in ([6, 1, 3, 4], [0, 7, 2, 5]):
            expert_map = torch.full((8,), -1, dtype=torch.int32, device=device)
            expert_map[owned] = torch.arange(4, dtype=torch.int32, device=device)
            rank = Layer(whole.w13[owned], whole.w2[owned], whole.activation)
            total += rank.check(x, weights, ids, expert_map, plan=plan).double()
        assert_accurate(total, whole.expected(x, weights, ids))


def test_groups_from_empty_to_just_over_a_tile(device, grouped_plan):
    ids = torch.repeat_interleave(torch.tensor([0, 1, 8, 15, 16, 17, 63, 65, 127, 129]))
    ids = ids[torch.randperm(len(ids))].int().to(device)
    layer = Layer.random(device, experts=10)
    layer.check(layer.input(len(ids)), torch.ones(len(ids), 1, device=device), ids[:, None], plan=grouped_plan)


def test_a_batch_that_is_sorted_in_chunks(device):
    layer = Layer.random(device)
    layer.check(*layer.batch(plans.SORT_EDGES[-1] // 8 + 1, top_k=8), plan=plans.GROUPED_WIDE)


@pytest.mark.parametrize("variant", ["softmax", "biased-groups-mapped-padded"])
def test_fused_moe_equals_route_then_fused_experts(device, plan, variant):
    layer, plain = Layer.random(device), variant == "softmax"
    bias = normal(24, device=device, dtype=torch.float32, std=0.1)
    routing = Routing(2) if plain else Routing(3, "sigmoid", True, bias, 4, 2, 2.5)
    expert_map = None if plain else (torch.randperm(24) - 16).clamp(min=-1).int().to(device)
    for tokens in (1, plans.ROUTED_INSIDE, plans.ROUTED_INSIDE + 1):
        x, logits = layer.input(tokens), normal(tokens, 8 if plain else 24, device=device)
        padding = None if plain else torch.arange(tokens, device=device) == 2
        out = layer.run_routed(x, logits, routing, expert_map, padding=padding, plan=plan)
        assert_same_bits(out, layer.run(x, *routing(logits, padding), expert_map, plan=plan))
        assert_accurate(out, layer.expected(x, *reference.route(logits, routing, padding), expert_map))


@pytest.mark.parametrize(("experts", "top_k"), ODD_COUNTS[1:])
def test_many_experts_on_the_plans_that_the_library_picks(device, experts, top_k):
    layer, routing = Layer.random(device, experts, 32, 32), Routing(top_k)
    problem = layer.prepare().problem(top_k)
    # The interpreter takes seconds for each thousand slots.
    for tokens in around_switches(problem, 20_000 if device.type == "cuda" else 160 // top_k):
        x, logits = layer.input(tokens), (torch.arange(experts, device=device) / experts).expand(tokens, -1)
        assert_accurate(layer.run_routed(x, logits, routing), layer.expected(x, *reference.route(logits, routing)))


@examples(15)
@given(st.lists(st.tuples(st.integers(-2, 9), st.integers(-2, 9)), min_size=1, max_size=plans.ONE_KERNEL_TOKENS))
def test_any_ids_with_repeats_and_gaps(device, plan, ids):
    torch.manual_seed(0)
    layer = Layer.random(device)
    x, weights, _ = layer.batch(len(ids))
    layer.check(x, weights, torch.tensor(ids, dtype=torch.int32, device=device), plan=plan)


@examples(5)
@given(st.data())
def test_random_shapes(device, plan, data):
    torch.manual_seed(0)
    step = 32 if plan in (plans.HOPPER_ONE_KERNEL, plans.HOPPER_GROUPED) else 1
    experts, hidden = data.draw(st.integers(1, 6)), step * data.draw(st.integers(32 // step, 320 // step))
    layer = Layer.random(device, experts, hidden, data.draw(st.integers(24, 300)), bias=data.draw(st.booleans()))
    tokens, top_k = data.draw(st.integers(1, plans.ONE_KERNEL_TOKENS)), data.draw(st.integers(1, experts))
    layer.check(*layer.batch(tokens, top_k), plan=plan)
