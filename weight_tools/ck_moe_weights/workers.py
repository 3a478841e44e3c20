"""Working through pieces on a few threads, in order and with only a few in memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

import torch

from ck_moe_weights.pieces import PIECE_BYTES

Progress = Callable[[int, int], object]
_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_MOST_THREADS = 4


class Workers:
    """A context. `progress` is told the bytes done and the `total`."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._done, self._total, self._progress = 0, total, progress
        self._threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
        self._pool = ThreadPoolExecutor(self._threads)

    def __enter__(self) -> Self:
        self._torch_threads = torch.get_num_threads()
        torch.set_num_threads(1)  # or each of our threads starts as many again
        return self

    def __exit__(self, *_: Any) -> None:
        self._pool.shutdown()
        torch.set_num_threads(self._torch_threads)

    def advance(self, size: int) -> None:
        self._done += size
        if self._progress:
            self._progress(self._done, self._total)

    def run(
        self, work: Callable[[_Job], _Result], jobs: Iterable[tuple[int, _Job]], take: Callable[[_Result], object]
    ) -> None:
        """Give each job's result to `take`, in order. Jobs come with their size. None is running when this ends."""
        running: deque[tuple[int, Future[list[_Result]]]] = deque()

        def finish_oldest() -> None:
            size, results = running[0][0], running[0][1].result()
            running.popleft()
            for result in results:
                take(result)
            self.advance(size)

        try:
            for size, batch in _batches(jobs):
                running.append((size, self._pool.submit(list, map(work, batch))))
                if len(running) > self._threads + 1:
                    finish_oldest()
            while running:
                finish_oldest()
        finally:
            for _, future in running:
                future.exception()  # waits, so that the caller can close its files


def _batches(jobs: Iterable[tuple[int, _Job]]) -> Iterator[tuple[int, list[_Job]]]:
    """Handing a scale of four bytes to a thread would take longer than copying it."""
    total, batch = 0, []
    for size, job in jobs:
        total += size
        batch.append(job)
        if total >= 4 * PIECE_BYTES:
            yield total, batch
            total, batch = 0, []
    if batch:
        yield total, batch
