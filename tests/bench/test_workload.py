import pytest
import torch

from ck_moe import reference
from ck_moe_weights import MoEShape
from vllm_ck_moe.bench.results import Cell
from vllm_ck_moe.bench.shapes import NAMED_SHAPES, SKEWS
from vllm_ck_moe.bench.workload import PlainLayer, Workload, cold_copies, floor_us

GROUPED = MoEShape(256, 8, 32, 16, scoring="sigmoid", selection_bias=True, num_groups=8, top_groups=4)


def draw(shape, tokens, skew=0.0):
    torch.manual_seed(0)
    layer = PlainLayer.random(shape, torch.bfloat16, "cpu")
    return layer, Workload.random(layer, tokens, skew)


def test_the_floor_is_memory_at_one_token_and_arithmetic_at_many():
    shape = NAMED_SHAPES["qwen3-30b"]
    assert floor_us(shape, 1, active_experts=8) == pytest.approx(24.4, abs=0.05)
    assert floor_us(shape, 16384, active_experts=128) == pytest.approx(1566, abs=0.5)


def test_the_floor_counts_only_experts_that_a_token_picked():
    shape = MoEShape(128, 8, 32, 16)
    assert draw(shape, 1)[1].floor_us == floor_us(shape, 1, active_experts=8)


@pytest.mark.parametrize("shape", NAMED_SHAPES.values(), ids=NAMED_SHAPES)
def test_the_copies_of_a_layer_far_exceed_l2(shape):
    assert cold_copies(shape) * shape.experts * shape.weights_per_expert * 2 > 10 * 50e6


@pytest.mark.parametrize("shape", [MoEShape(512, 10, 32, 16), GROUPED], ids=["softmax", "grouped"])
@pytest.mark.parametrize("skew", SKEWS.values(), ids=SKEWS)
def test_a_sloppy_router_picks_the_same_experts(shape, skew):
    layer, workload = draw(shape, 300, skew)
    logits = workload.logits[-1]
    exact, sloppy = (
        reference.route(each, layer.routing)[1] for each in (logits, logits + 0.1 * torch.randn_like(logits))
    )
    assert torch.equal(exact.sort().values, sloppy.sort().values)


def test_skew_loads_a_few_experts_and_other_ones_in_each_call():
    def loads(skew):
        layer, workload = draw(MoEShape(128, 8, 32, 16), 2048, skew)
        chosen = [reference.route(logits, layer.routing)[1].flatten() for logits in workload.logits]
        return torch.stack([ids.bincount(minlength=128) for ids in chosen]) / (2048 * 8 / 128)

    assert loads(SKEWS["uniform"]).max() < 1.5
    busiest, favourites = loads(SKEWS["skewed"]).max(dim=1)
    assert busiest.min() > 5
    assert len(favourites.unique()) > 1


@pytest.mark.parametrize("damage", [0.0, 1.05, torch.nan])
@pytest.mark.parametrize("side", ["ours", "stock"])
def test_one_wrong_row_fails_the_cell(damage, side):
    layer, workload = draw(GROUPED, 300)
    out = layer.answer(workload.x, workload.logits[-1]).bfloat16()
    right = workload.error(out)
    out[-1] *= damage
    cell = Cell("shape", "uniform", 300)
    cell.judge(ours=right, stock=right)
    assert cell.failure is None
    cell.judge(**{"ours": right, "stock": right, side: workload.error(out)})
    assert f": {side} has relative error" in cell.failure
