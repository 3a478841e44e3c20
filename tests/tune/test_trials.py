"""Challengers against the reference, on real kernels. The clock is made up, so that any plan can be the faster."""

from dataclasses import replace

import pytest
import torch

import ck_moe
from ck_moe.launch import describe
from tests.kernels import plans
from tests.tune.targets import target
from vllm_ck_moe.tune import random_layer, trials

TOKENS = 20


@pytest.fixture
def microseconds(monkeypatch):
    """By plan, with uniform and with skewed routing. Calls are made afresh in place of a CUDA graph's replay."""
    times, ran = {}, []
    fused_moe = ck_moe.fused_moe
    monkeypatch.setattr(ck_moe, "fused_moe", lambda *args, **rest: ran.append(rest["plan"]) or fused_moe(*args, **rest))

    class Calls:
        def __init__(self, copies, workload):
            self.call = lambda: copies[0](workload.x, workload.logits[-1])
            self.error, self.plan, self.skewed = workload.error(self.call()), ran[-1], len(workload.x) < TOKENS

        def replay_us(self):
            if times.get("runs"):
                self.call()
            return times.get(self.plan, (100, 100))[self.skewed]

    monkeypatch.setattr(trials, "InPlaceCalls", Calls)
    monkeypatch.setattr(random_layer, "copies_to_stay_cold", lambda size: 2)
    return times


def contest(device, scheme=None, path="grouped", **options):
    layer = target(scheme, (4, 2, 256, 128), describe(device), **options)
    best = plans.fitted(path, layer.problem)
    judge = trials.Trials(layer, [TOKENS], device)
    assert judge.hold(TOKENS, best) == 100
    return judge, replace(best, keep=not best.keep)


SIGMOID = ck_moe.Routing(2, "sigmoid", True, torch.empty(8, device="meta"), 4, 2, 2.5)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        (None, {"ranks": 2, "routing": SIGMOID}),
        ("bf12", {"activation": "relu2_no_mul", "weight_on_input": True}),
        ("fp8-cut-64", {"path": "quantizing"}),
        ("fp8-tensor-fp16", {}),
        ("int8", {"path": "quantizing"}),
        ("int4-64-zeros-fp16", {}),
        ("mxfp4", {"activation": "swigluoai", "expert_bias": True}),
    ],
)
def test_a_right_and_faster_plan_wins(microseconds, device, scheme, options):
    judge, challenger = contest(device, scheme, **options)
    microseconds[challenger] = 80, 80
    assert judge.challenge(TOKENS, challenger) == (pytest.approx(1.25), True, None)


def test_noise_does_not_win_and_nor_does_a_loss_on_one_routing(microseconds, device):
    judge, challenger = contest(device)
    for times in ((99.4, 99.4), (80, 104), (104, 80), (120, 120)):
        microseconds[challenger] = times
        assert judge.challenge(TOKENS, challenger)[1:] == (False, None)


def test_a_clear_loser_costs_one_graph_and_a_winner_is_not_captured_again(microseconds, device, monkeypatch):
    judge, challenger = contest(device)
    captured, capture = [], trials.InPlaceCalls
    monkeypatch.setattr(trials, "InPlaceCalls", lambda *arguments: captured.append(1) or capture(*arguments))
    microseconds[challenger] = 125, 50
    assert judge.challenge(TOKENS, challenger) == (pytest.approx(0.8), False, None)
    assert len(captured) == 1
    microseconds[challenger] = 80, 90
    assert judge.challenge(TOKENS, challenger).won
    assert judge.hold(TOKENS, challenger) == 80
    assert len(captured) == 3


@pytest.mark.parametrize(("scheme", "path"), [(None, "grouped"), ("fp8-block", "quantizing")])
def test_a_fast_plan_that_loses_one_slot_is_dropped(microseconds, device, monkeypatch, scheme, path):
    judge, challenger = contest(device, scheme, path)
    microseconds[challenger] = 50, 50
    right = ck_moe.fused_moe

    def wrong(x, experts, logits, routing, *rest, **options):
        out = right(x, experts, logits, routing, *rest, **options)
        out[-1:] = right(x[-1:], experts, logits[-1:], replace(routing, top_k=1), plan=challenger)
        return out

    monkeypatch.setattr(ck_moe, "fused_moe", wrong)
    outcome = judge.challenge(TOKENS, challenger)
    assert not outcome.won
    assert "its output is off" in outcome.fault


def test_a_plan_whose_bits_change_is_dropped(microseconds, device, monkeypatch):
    judge, challenger = contest(device)
    microseconds[challenger] = 50, 50
    right, calls = ck_moe.fused_moe, []

    def racy(*arguments, out, **options):
        calls.append(out.data_ptr())
        if calls.count(out.data_ptr()) == 1:
            return right(*arguments, out=out, **options)
        out[0, 0] = len(calls)

    monkeypatch.setattr(ck_moe, "fused_moe", racy)
    microseconds["runs"] = True
    assert judge.challenge(TOKENS, challenger) == (0, False, "its output changes from run to run")
