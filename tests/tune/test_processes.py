"""The processes behind the search: what a bad plan does to them, and that none lives long enough to grow."""

import contextlib
import os
import time

import pytest

from ck_moe.launch import Launch
from ck_moe.rule_of_thumb import guess_plan
from tests.tune.targets import target
from vllm_ck_moe.tune import compiler, referee
from vllm_ck_moe.tune.trials import Outcome


class Acting:
    """Trials in which a plan is a word that says what happens."""

    def __init__(self, target, counts):
        self.best = None

    def hold(self, tokens, plan):
        self.best = plan
        self.challenge(tokens, plan)
        return os.getpid()

    def challenge(self, tokens, plan):
        assert self.best
        if plan == "hangs":
            time.sleep(600)
        if plan == "dies":
            os._exit(1)
        if plan == "faults":
            raise RuntimeError("an illegal memory access was encountered")
        return Outcome(1.5, True)


@pytest.fixture
def judge():
    with contextlib.closing(referee.Referee(Acting)) as started:
        started.take_on(None, [1])
        yield started


def test_a_plan_that_hangs_or_breaks_the_process_costs_only_itself(judge, monkeypatch):
    monkeypatch.setattr(referee, "TRIAL_SECONDS", 0.5)
    processes = set()
    for plan, fault in (("hangs", "did not end within 0.5 s"), ("dies", "process died"), ("faults", "illegal memory")):
        processes.add(judge.hold(1, "works"))
        outcome = judge.challenge(1, plan)
        assert not outcome.won
        assert fault in outcome.fault
    assert len(processes) == 3
    assert not any(os.path.exists(f"/proc/{process}") for process in processes)


def test_the_process_is_replaced_after_so_many_trials_and_a_broken_best_plan_stops_the_run(judge, monkeypatch):
    monkeypatch.setattr(referee, "_TRIALS_A_PROCESS", 2)
    processes = []
    for _ in range(3):
        processes.append(judge.hold(1, "works"))
        assert judge.challenge(1, "works").won
    assert processes[0] == processes[1] != processes[2]
    with pytest.raises(ValueError, match=r"the plan in use for 1 tokens could not be timed: .*illegal memory"):
        judge.hold(1, "faults")


def test_a_kernel_that_does_not_compile_gives_its_reason(monkeypatch):
    def fail(launch):
        raise RuntimeError("ptxas gave up\nat length")

    monkeypatch.setattr(Launch, "compile", fail)
    layer = target()
    assert compiler._compile(layer, 1, guess_plan(layer.problem, 1), 0) == "RuntimeError: ptxas gave up"
