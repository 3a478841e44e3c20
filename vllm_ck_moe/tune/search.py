"""Climbs from the plans in use to faster ones, at all token counts side by side, until none wins or time is up."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ck_moe.plans import Plan, Problem
from vllm_ck_moe.bench.target import Target
from vllm_ck_moe.tune.candidates import challengers, change_id
from vllm_ck_moe.tune.compiler import Compiler
from vllm_ck_moe.tune.referee import Referee
from vllm_ck_moe.tune.standings import Standings
from vllm_ck_moe.tune.trials import Outcome

_TRIALS_A_TURN = 4
_TURN_SECONDS = 0.15  # so that the slow trials of large batches get no more than their share of the budget
_IDLE_SECONDS = 0.02
_REACH = 4  # A winner is offered to batches this many times larger or smaller.


class Trial(NamedTuple):
    tokens: int
    best: Plan
    challenger: Plan
    outcome: Outcome


@dataclass
class Search:
    target: Target
    token_counts: Sequence[int]
    standings: Standings
    compiler: Compiler
    referee: Referee
    trials: list[Trial] = field(default_factory=list)

    def run(self, deadline: float, on_turn: Callable[[], None] = lambda: None) -> None:
        """`deadline` is on the clock of `time.monotonic`."""
        self.referee.take_on(self.target, self.token_counts)
        while (waiting := self._waiting()) and time.monotonic() < deadline:
            self._request(waiting)
            before = len(self.trials)
            for tokens, plans in waiting.items():
                self._take_turn(tokens, plans, deadline)
                on_turn()
            if len(self.trials) == before:
                time.sleep(_IDLE_SECONDS)

    def _waiting(self) -> dict[int, list[Plan]]:
        """The challengers that are left, for each token count that has any."""
        waiting, by_tokens = {}, self.standings.by_tokens
        for tokens in self.token_counts:
            standing = by_tokens[tokens]
            neighbours = (each.plan for most, each in by_tokens.items() if tokens / _REACH <= most <= tokens * _REACH)
            changes = _changes(self.target.problem, tokens, standing.plan, tuple(neighbours))
            waiting[tokens] = [plan for plan, change in changes if change not in standing.tried]
            standing.finished = not waiting[tokens]
        return {tokens: plans for tokens, plans in waiting.items() if plans}

    def _request(self, waiting: dict[int, list[Plan]]) -> None:
        """The best plans, then each token count's first challenger, and so on."""
        for tokens in waiting:
            self.compiler.request(self.target, tokens, self.standings.by_tokens[tokens].plan)
        for rank in itertools.zip_longest(*waiting.values()):
            for tokens, plan in zip(waiting, rank, strict=True):
                if self.compiler.is_busy:
                    return
                if plan is not None:
                    self.compiler.request(self.target, tokens, plan)

    def _take_turn(self, tokens: int, plans: list[Plan], deadline: float) -> None:
        standing, before = self.standings.by_tokens[tokens], len(self.trials)
        best, end = standing.plan, time.monotonic() + _TURN_SECONDS
        if not self.compiler.is_done(self.target, tokens, best):
            return
        for plan in [plan for plan in plans if self.compiler.is_done(self.target, tokens, plan)][:_TRIALS_A_TURN]:
            if time.monotonic() >= deadline:
                break
            standing.microseconds = self.referee.hold(tokens, best)
            failure = self.compiler.failure(self.target, tokens, plan)
            outcome = (
                Outcome(fault=f"it does not compile: {failure}") if failure else self.referee.challenge(tokens, plan)
            )
            self.trials.append(Trial(tokens, best, plan, outcome))
            standing.tried.add(change_id(best, plan))
            if outcome.won:
                standing.tried.add(change_id(plan, best))
                standing.plan, standing.gain = plan, standing.gain * outcome.gain
                standing.microseconds = self.referee.hold(tokens, plan)
            if outcome.won or time.monotonic() >= end:
                break
        if len(self.trials) > before:
            self.standings.save()


@functools.lru_cache(maxsize=256)
def _changes(problem: Problem, tokens: int, best: Plan, neighbours: tuple[Plan, ...]) -> list[tuple[Plan, str]]:
    return [(plan, change_id(best, plan)) for plan in challengers(problem, tokens, best, neighbours)]
