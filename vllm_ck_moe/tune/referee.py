"""Runs the trials in a process of their own, so that a plan that hangs or breaks the GPU costs only itself."""

from collections.abc import Callable, Sequence
from typing import Any

from ck_moe.plans import Plan
from vllm_ck_moe.bench.target import Target
from vllm_ck_moe.tune.trials import Outcome, Trials
from vllm_ck_moe.tune.worker import Stopped, Worker

TRIAL_SECONDS = 15.0
_SET_UP_SECONDS = 600.0
_CALLS_A_PROCESS = 3000  # Triton never frees a kernel, so the process is replaced.


class Referee:
    def __init__(self, make_trials: Callable[[Target, Sequence[int]], Any] = Trials) -> None:
        self._worker = Worker(make_trials)

    def close(self) -> None:
        self._worker.close()

    def take_on(self, target: Target, token_counts: Sequence[int]) -> None:
        """The weights and the reference are made in the background."""
        self._worker.set_up(target, token_counts)

    def hold(self, tokens: int, plan: Plan) -> float:
        """As `Trials.hold`; it must come before each challenge. Raises ValueError if the plan does not work."""
        if self._worker.calls >= _CALLS_A_PROCESS:
            self._worker.restart()
        try:
            return self._worker.call("hold", tokens, plan, seconds=_SET_UP_SECONDS)
        except Stopped as error:
            raise ValueError(f"the plan in use for {tokens} tokens could not be timed: {error}") from None

    def challenge(self, tokens: int, plan: Plan) -> Outcome:
        try:
            return self._worker.call("challenge", tokens, plan, seconds=TRIAL_SECONDS)
        except Stopped as error:
            return Outcome(fault=str(error))
