"""Timing calls in CUDA graphs, with the GPU to oneself. Imports no vLLM."""

import fcntl
import functools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ck_moe.reference import RelativeError
from vllm_ck_moe.bench.workload import Workload

Layer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # (x, logits) -> output

WARM_REPLAYS, TIMED_REPLAYS = 2, 9


class Graph:
    """The `calls` calls of `call_all` in one CUDA graph, with the error of the output that it returns."""

    def __init__(
        self, call_all: Callable[[], Any], calls: int, error: Callable[[Any], RelativeError], pool: Any = None
    ) -> None:
        """Graphs with one `pool`, from `torch.cuda.graph_pool_handle`, share their temporary memory."""
        self._keep_alive = call_all  # The graph holds only the addresses of its inputs.
        self._calls = calls
        self._graph = torch.cuda.CUDAGraph()
        out = self._capture(call_all, pool)
        for part in out if isinstance(out, Sequence) else [out]:
            if part is not None:  # Only what the replay writes may pass the check.
                part.fill_(torch.nan if part.is_floating_point() else -1)
        self._graph.replay()
        self.error = error(out)

    def _capture(self, call_all: Callable[[], Any], pool: Any) -> Any:
        call_all()  # Nothing may compile during capture.
        with torch.cuda.graph(self._graph, pool):
            return call_all()

    def replay_us(self) -> float:
        """Microseconds a call, over one replay."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end) / self._calls


class CapturedCalls(Graph):
    """A workload's calls, cycling through copies of a layer."""

    def __init__(self, copies: Sequence[Layer], workload: Workload, pool: Any = None) -> None:
        def call_all() -> torch.Tensor:
            for index, logits in enumerate(workload.logits):
                out = copies[index % len(copies)](workload.x, logits)
            return out

        super().__init__(call_all, len(workload.logits), workload.error, pool)


class InPlaceCalls(CapturedCalls):
    """Calls that allocate nothing and launch the same kernels, and so can be captured at far less cost."""

    def __init__(self, copies: Sequence[Layer], workload: Workload) -> None:
        self._first_call = functools.partial(copies[0], workload.x, workload.logits[0])
        super().__init__(copies, workload)

    def _capture(self, call_all: Callable[[], Any], pool: Any) -> Any:
        """`torch.cuda.graph` would hand all cached memory back to the driver, to make room for the graph's own."""
        self._first_call()
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream()):
            self._graph.capture_begin()
            try:
                return call_all()
            finally:
                self._graph.capture_end()


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """The default stream cannot be captured."""
    return torch.cuda.Stream()


def median_us(graphs: Sequence[Graph], before_each: Callable[[], object] = lambda: None) -> list[float]:
    """Each graph's median time a call. The graphs take turns, so that all see the same clocks and temperature."""

    def replay_us(graph: Graph) -> float:
        before_each()
        return graph.replay_us()

    rounds = [[replay_us(graph) for graph in graphs] for _ in range(WARM_REPLAYS + TIMED_REPLAYS)]
    return [statistics.median(times) for times in zip(*rounds[WARM_REPLAYS:], strict=True)]


@contextmanager
def gpu_lock(*, exclusive: bool) -> Iterator[None]:
    """Shared among a user's processes while they prepare, and exclusive while one of them times."""
    with Path(tempfile.gettempdir(), f"ck-moe-timing-{os.getuid()}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
