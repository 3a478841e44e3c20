"""Builds a model in a process of its own, while the caller does its own imports. Imports no torch."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from vllm_ck_moe.console import exiting_on_signals

if TYPE_CHECKING:
    from vllm_ck_moe.bench.target import Target

_EXIT_SECONDS = 10.0  # for it to remove its temporary files


@contextlib.contextmanager
def building(model: str, tp: int | None, arguments: Sequence[str]) -> Iterator[Callable[[], list["Target"]]]:
    """Yields a function that waits for what `model_targets` returns or raises."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_build, args=(theirs, model, tp, arguments))

    def wait() -> list["Target"]:
        try:
            found = ours.recv()
        except EOFError:
            raise ValueError(f"{model}: the process that builds the model died") from None
        ours.close()
        if isinstance(found, str):
            raise ValueError(found)
        return found

    with exiting_on_signals(), ours:
        process.start()
        theirs.close()
        try:
            yield wait
        finally:
            if not ours.closed:  # Nobody will take its answer.
                process.terminate()
            process.join(_EXIT_SECONDS)
            process.kill()
            process.join()


def _build(connection: Connection, model: str, tp: int | None, arguments: Sequence[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports it.
    from vllm_ck_moe.tune.model import model_targets

    try:
        with exiting_on_signals():
            connection.send(model_targets(model, tp, arguments))
    except (ValueError, OSError) as error:
        connection.send(str(error))
