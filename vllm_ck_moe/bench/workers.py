"""A process for each job: they import and compile side by side, time one at a time, and fail alone."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import torch

from vllm_ck_moe.bench.hashes import hash_kernels
from vllm_ck_moe.bench.results import ShapeResult, one_line
from vllm_ck_moe.bench.shapes import Job
from vllm_ck_moe.bench.timing import gpu_lock
from vllm_ck_moe.bench.workload import cold_copies

STEPS_PER_CELL = 2  # prepared, then timed
PROCESS_BYTES = 2**30

AnyJob = TypeVar("AnyJob")
# A worker sends None for each prepared cell, perhaps a dict of its sides, and then each timed cell.
Send = Callable[[Any], None]
Work = Callable[[Any, Path, Send, int], None]  # (job, a folder of its own, send, timeout)


class Result(Protocol):
    """What comes back for one job: an entry of `cells` for each of `job.cells`."""

    job: Any
    cells: list[Any]
    log: Path | None

    def fail_the_rest(self, reason: str) -> None: ...


def gpu_bytes(job: Job) -> int:
    """A generous estimate of a worker's GPU memory."""
    shape = job.shape
    copies = 2 * cold_copies(shape, job.bytes_per_weight) + 1
    weights = round(shape.experts * shape.weights_per_expert * job.bytes_per_weight * copies)
    scratch = max(job.tokens) * shape.top_k * 2 * (shape.hidden + 2 * shape.intermediate)
    inputs = len(job.routings) * sum(job.tokens) * (shape.hidden + 4 * shape.experts)
    graphs = max(job.tokens) * 6 * shape.hidden
    return PROCESS_BYTES + weights + 2 * (scratch + inputs + graphs)


def waves(jobs: list[AnyJob], free_bytes: int, most: int, size: Callable[[Any], int] = gpu_bytes) -> list[list[AnyJob]]:
    """Consecutive jobs that fit on the GPU together. One that seems too large still gets its try, alone."""
    groups: list[list[AnyJob]] = []
    for job in jobs:
        if groups and len(groups[-1]) < most and sum(map(size, [*groups[-1], job])) <= free_bytes:
            groups[-1].append(job)
        else:
            groups.append([job])
    return groups


@contextlib.contextmanager
def holding_gpu(timeout: int, *, exclusive: bool) -> Iterator[None]:
    """The alarm ends this process even inside a hung kernel, so that it cannot hold the lock for ever."""
    with gpu_lock(exclusive=exclusive):
        signal.alarm(timeout)
        try:
            yield
        finally:
            signal.alarm(0)


def benchmark_shape(job: Job, folder: Path, send: Send, timeout: int) -> None:
    with holding_gpu(timeout, exclusive=False):
        from vllm_ck_moe.bench import measure  # Importing vLLM is slow, and touches the GPU.

        hash_kernels()
        sides, prepared = measure.prepare(job, folder, torch.device("cuda", 0), lambda: send(None))
        send(sides)
    with holding_gpu(timeout, exclusive=True):
        while prepared:  # Popping frees each graph while the lock is still held.
            send(measure.timed(*prepared.pop(0)))


def run_wave(results: Sequence[Result], timeout: int, advance: Callable[[], None], work: Work) -> None:
    """Fills in `results`. Every cell of every job comes back, timed or with the reason why not."""
    workers = [_Worker(result, timeout, work) for result in results]
    try:
        running = {worker.connection: worker for worker in workers}
        while running:
            for connection in cast(list[Connection], wait(list(running))):
                if not running[connection].receive(advance):
                    del running[connection]
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self, result: Result, timeout: int, work: Work) -> None:
        self.result = result
        self._folder = Path(tempfile.mkdtemp(prefix="ck-moe-bench-"))
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_worker_main, args=(work, result.job, self._folder, theirs, timeout))
        self._process.start()
        theirs.close()

    def receive(self, advance: Callable[[], None]) -> bool:
        """Take one message; False once no more will come."""
        try:
            message = self.connection.recv()
        except EOFError:
            self._process.join()
            timed_out = self._process.exitcode == -signal.SIGALRM
            message = "ran past --timeout" if timed_out else f"its process ended with code {self._process.exitcode}"
        if isinstance(message, str):
            self.result.fail_the_rest(message)
        elif isinstance(message, dict):
            cast(ShapeResult, self.result).sides = message
        else:
            if message is not None:
                self.result.cells.append(message)
            advance()
        return len(self.result.cells) < len(self.result.job.cells)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()
        if any(cell.failure for cell in self.result.cells):
            self.result.log = self._folder / "log"
        else:
            shutil.rmtree(self._folder)


def _worker_main(work: Work, job: Any, folder: Path, connection: Any, timeout: int) -> None:
    with (folder / "log").open("w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    try:
        work(job, folder, connection.send, timeout)
    except Exception as error:
        traceback.print_exc()
        connection.send(one_line(error))
    # Giving memory back would disturb the timing of another job, so wait here to be stopped.
    connection.poll(None)
