"""The search and its files, against a made-up GPU on which some settings are known to be faster."""

import json
import math
import time
from dataclasses import replace

import pytest

import ck_moe
from ck_moe import tables
from ck_moe.plans import GroupedPlan
from ck_moe.rule_of_thumb import guess_plan
from ck_moe.schedule import schedule
from tests.tune.targets import target
from vllm_ck_moe.console import plain_console
from vllm_ck_moe.tune import report
from vllm_ck_moe.tune.search import Search
from vllm_ck_moe.tune.standings import Standings
from vllm_ck_moe.tune.trials import Outcome

TARGET = target("int4")
PROBLEM, COUNTS, SETUP = TARGET.problem, (64, 1024, 16384), {"gpu": "made up"}


class Killed(BaseException):
    pass


class MadeUp:
    """As compiler and referee. Three stages up and two down are fastest."""

    is_busy = False

    def __init__(self, killed_after=math.inf, uncompilable=lambda plan: False, wrong=lambda plan: False):
        self.killed_after, self.uncompilable, self.wrong = killed_after, uncompilable, wrong
        self.requested, self.best, self.timed = set(), {}, []

    def request(self, target, tokens, plan):
        self.requested.add((tokens, plan))

    def is_done(self, target, tokens, plan):
        return (tokens, plan) in self.requested

    def failure(self, target, tokens, plan):
        return "ptxas gave up" if self.uncompilable(plan) else None

    def take_on(self, target, counts):
        pass

    def hold(self, tokens, plan):
        self.best[tokens] = plan
        return self.microseconds(plan)

    def challenge(self, tokens, plan):
        assert not self.uncompilable(plan)
        if len(self.timed) >= self.killed_after:
            raise Killed
        self.timed.append((tokens, (self.best[tokens], plan)))  # Against a new best, a plan is a new trial.
        gain = self.microseconds(self.best[tokens]) / self.microseconds(plan)
        return Outcome(fault="its output is off") if self.wrong(plan) else Outcome(gain, gain > 1.01)

    @staticmethod
    def microseconds(plan):
        return 100 + 5 * (abs(plan.up.stages - 3) + abs(plan.down.stages - 2)) if isinstance(plan, GroupedPlan) else 999


def run(gpu, counts=COUNTS, setup=SETUP, seconds=60):
    search = Search(TARGET, counts, Standings(PROBLEM, setup), gpu, gpu)
    search.run(time.monotonic() + seconds)
    return search


def served(tokens):
    schedule.cache_clear()
    return ck_moe.choose_plan(PROBLEM, tokens)


def test_the_winners_are_served_and_other_rows_stay(own_tables, monkeypatch):
    monkeypatch.setattr(tables, "SHIPPED", own_tables / "none")  # so that the search starts from the rule
    search = run(MadeUp())
    assert ck_moe.plan_source(PROBLEM) == f"table {own_tables / tables.table_name(PROBLEM)}"
    assert {(served(tokens).up.stages, served(tokens).down.stages) for tokens in (33, 64, 513, 1024, 10**6)} == {(3, 2)}
    assert all(served(tokens) == guess_plan(PROBLEM, tokens) for tokens in (1, 32, 128, 512, 2048))
    summary = json.loads(json.dumps(report.as_json(search)))
    assert summary["finished"]
    for row in summary["rows"]:
        assert row["microseconds"] == 100
        assert row["gain"] == pytest.approx(MadeUp.microseconds(guess_plan(PROBLEM, row["up_to"])) / 100)
    assert sorted(path.suffix for path in own_tables.iterdir()) == [".json", ".progress"]


def test_a_second_run_starts_at_the_token_count_where_the_first_stopped(own_tables):
    run(MadeUp(), COUNTS[:1])
    run(second := MadeUp())
    assert {tokens for tokens, _ in second.timed} == set(COUNTS[1:])
    run(third := MadeUp())
    assert not third.timed


@pytest.mark.parametrize("trials", [1, 5, 18, 40])
def test_a_kill_leaves_a_table_that_loads_and_costs_one_turn_at_most(own_tables, trials):
    with pytest.raises(Killed):
        run(first := MadeUp(killed_after=trials))
    assert isinstance(served(64), GroupedPlan)
    run(second := MadeUp())
    assert len(set(first.timed) & set(second.timed)) < 4
    assert all(MadeUp.microseconds(served(tokens)) == 100 for tokens in COUNTS)


def test_plans_that_do_not_compile_or_are_fast_but_wrong_are_dropped(own_tables, capsys):
    def has(gemm, stages):
        return lambda plan: isinstance(plan, GroupedPlan) and getattr(plan, gemm).stages == stages

    search = run(MadeUp(uncompilable=has("up", 3), wrong=has("down", 2)))
    assert all(served(tokens).up.stages != 3 and served(tokens).down.stages == 3 for tokens in COUNTS)
    faults = {trial.outcome.fault for trial in search.trials}
    assert faults == {None, "it does not compile: ptxas gave up", "its output is off"}
    report.show(search, plain_console())
    assert "candidates did not work and were dropped" in capsys.readouterr().out


def test_no_trial_starts_after_the_deadline(own_tables):
    search = run(gpu := MadeUp(), seconds=0)
    assert not gpu.timed
    assert not report.as_json(search)["finished"]


def test_slow_trials_of_large_batches_leave_the_budget_to_the_others(own_tables, monkeypatch):
    gpu = MadeUp(wrong=lambda plan: True)
    monkeypatch.setattr(time, "monotonic", lambda: sum(0.5 if tokens > 1024 else 0.02 for tokens, _ in gpu.timed))
    run(gpu, seconds=1.3)
    assert [tokens for tokens, _ in gpu.timed] == 2 * [*4 * [64], *4 * [1024], 16384]


@pytest.mark.parametrize("change", ["another GPU", "no table", b"", b"[]", b"\xff", b'{"setup": {"gpu": "made up"}}'])
def test_progress_that_does_not_apply_is_not_trusted(own_tables, change):
    path = run(MadeUp()).standings.path
    if change == "no table":
        path.unlink()
    elif isinstance(change, bytes):
        path.with_suffix(".progress").write_bytes(change)
    run(again := MadeUp(), setup={"gpu": "another"} if change == "another GPU" else SETUP)
    assert {tokens for tokens, _ in again.timed} == set(COUNTS)


def test_a_users_own_rows_are_kept(own_tables):
    small, large = guess_plan(PROBLEM, 16), guess_plan(PROBLEM, 16384)
    rows = (3, small), (20000, large), (40000, replace(large, keep=True)), (50000, replace(large, tile=64))
    (own_tables / tables.table_name(PROBLEM)).write_text(tables.format_table(rows))
    run(MadeUp(), [16384])
    assert [served(tokens) for tokens in (3, 4, 20001, 40001)] == [plan for _, plan in rows]
    assert served(20000) == served(16384) != large


def test_a_damaged_table_is_named_and_left_as_it_is(own_tables):
    (path := own_tables / tables.table_name(PROBLEM)).write_text("{")
    with pytest.raises(ValueError, match=path.name):
        run(MadeUp())
    assert path.read_text() == "{"


def test_a_full_disk_leaves_the_last_table(own_tables, monkeypatch):
    standings = run(MadeUp(), [64]).standings
    before = {path: path.read_bytes() for path in own_tables.iterdir()}

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        run(MadeUp())
    assert standings.path in before
    assert {path: path.read_bytes() for path in own_tables.iterdir()} == before
