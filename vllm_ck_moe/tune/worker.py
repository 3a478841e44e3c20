"""An object in a process of its own, so that a call that hangs or kills the process costs only itself."""

import contextlib
import gc
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from vllm_ck_moe.bench.results import one_line
from vllm_ck_moe.tune import forks


class Stopped(Exception):
    """The call failed, and the process has been replaced."""


class Worker:
    def __init__(self, make: Callable[..., Any]) -> None:
        self.calls = 0  # that this process has taken
        self._make = make
        self._arguments: tuple[Any, ...] | None = None
        self._closed = False
        self._lock = threading.Lock()
        self._start()

    def set_up(self, *arguments: Any) -> None:
        """Makes the object in the background, and again in each later process."""
        self._arguments = arguments
        with contextlib.suppress(ConnectionError):  # The next call reports the death.
            self._connection.send((None, arguments))

    def call(self, method: str, *arguments: Any, seconds: float) -> Any:
        self.calls += 1
        try:
            self._connection.send((method, arguments))
            late = f"it did not end within {seconds:g} s", None
            failure, result = self._connection.recv() if self._connection.poll(seconds) else late
        except (EOFError, OSError):
            failure = "its process died"
        if failure:
            self.restart()
            raise Stopped(failure)
        return result

    def restart(self) -> None:
        with self._lock:
            if not self._closed:
                self._stop()
                self._start()

    def close(self) -> None:
        """From any thread. A call in progress raises Stopped."""
        with self._lock:
            self._closed = True
            self._stop()

    def _start(self) -> None:
        context = forks.context()
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._make, theirs, dict(os.environ)), daemon=True)
        self._process.start()
        theirs.close()
        self.calls = 0
        if self._arguments is not None:
            self.set_up(*self._arguments)

    def _stop(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(make: Callable[..., Any], connection: Connection, environment: dict[str, str]) -> None:
    os.environ.update(environment)  # A fork has that of the time when its server started.
    gc.freeze()  # or each full collection would walk, and so copy, all that torch has imported
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports it.
    served = None
    with contextlib.suppress(EOFError, ConnectionError):  # The parent was killed.
        while True:
            method, arguments = connection.recv()
            try:
                if method is None:
                    served = None  # to free the last one's memory first
                    served = make(*arguments)
                else:
                    connection.send((None, getattr(served, method)(*arguments)))
            except Exception as error:
                connection.send((one_line(error), None))
