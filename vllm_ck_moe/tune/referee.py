"""Runs the trials in a process of their own, so that a plan that hangs or breaks the GPU costs only itself."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from ck_moe.plans import Plan
from vllm_ck_moe.bench.results import one_line
from vllm_ck_moe.bench.target import Target
from vllm_ck_moe.tune.trials import Outcome, Trials

MakeTrials = Callable[[Target, Sequence[int]], Any]

TRIAL_SECONDS = 15.0
_SET_UP_SECONDS = 600.0
_TRIALS_A_PROCESS = 1500  # Triton never frees a kernel, so the process is replaced.


class _Stopped(Exception):
    """The process failed, and has been replaced."""


class Referee:
    """It starts at once, so that its imports overlap with the search for the target."""

    def __init__(self, make_trials: MakeTrials = Trials) -> None:
        self._make_trials = make_trials
        self._job: tuple[Target, Sequence[int]] | None = None
        self._start()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def take_on(self, target: Target, token_counts: Sequence[int]) -> None:
        """The weights and the reference are made in the background."""
        self._job = target, token_counts
        self._connection.send((None, self._job))

    def hold(self, tokens: int, plan: Plan) -> float:
        """As `Trials.hold`; it must come before each challenge. Raises ValueError if the plan does not work."""
        if self._trials >= _TRIALS_A_PROCESS:
            self._restart()
        try:
            return self._call("hold", (tokens, plan), _SET_UP_SECONDS)
        except _Stopped as error:
            raise ValueError(f"the plan in use for {tokens} tokens could not be timed: {error}") from None

    def challenge(self, tokens: int, plan: Plan) -> Outcome:
        self._trials += 1
        try:
            return self._call("challenge", (tokens, plan), TRIAL_SECONDS)
        except _Stopped as error:
            return Outcome(fault=str(error))

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._make_trials, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._trials = 0

    def _restart(self) -> None:
        self.close()
        self._start()
        assert self._job is not None
        self.take_on(*self._job)

    def _call(self, method: str, arguments: tuple[Any, ...], seconds: float) -> Any:
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(seconds):
                raise _Stopped(f"it did not end within {seconds:g} s")
            failure, result = self._connection.recv()
        except (EOFError, OSError):
            failure = "its process died"
        except _Stopped as error:
            failure = str(error)
        if failure:
            self._restart()
            raise _Stopped(failure)
        return result


def _serve(make_trials: MakeTrials, connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports it.
    trials = None
    with contextlib.suppress(EOFError, ConnectionError):  # The parent was killed.
        while True:
            method, arguments = connection.recv()
            try:
                if method is None:
                    trials = None  # to free the last target's memory first
                    trials = make_trials(*arguments)
                else:
                    connection.send((None, getattr(trials, method)(*arguments)))
            except Exception as error:
                connection.send((one_line(error), None))
