"""Timing layers in CUDA graphs, with the GPU to oneself. Imports no vLLM."""

import fcntl
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from vllm_ck_moe.bench.workload import Workload

Layer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # (x, logits) -> output

WARM_REPLAYS, TIMED_REPLAYS = 2, 9


class CapturedCalls:
    """A workload's calls in one CUDA graph, cycling through copies of a layer, with the error of its last output."""

    def __init__(self, copies: Sequence[Layer], workload: Workload, pool: Any = None) -> None:
        """Graphs with one `pool`, from `torch.cuda.graph_pool_handle`, share their temporary memory."""
        self._keep_alive = copies, workload  # The graph holds only their addresses.
        self._calls = len(workload.logits)

        def call_all() -> torch.Tensor:
            for index, logits in enumerate(workload.logits):
                out = copies[index % len(copies)](workload.x, logits)
            return out

        call_all()  # Nothing may compile during capture.
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, pool):
            out = call_all()
        out.fill_(torch.nan)
        self._graph.replay()
        self.error = workload.error(out)

    def replay_us(self) -> float:
        """Microseconds a call, over one replay."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end) / self._calls


def median_us(graphs: Sequence[CapturedCalls]) -> list[float]:
    """Each graph's median time a call. The graphs take turns, so that all see the same clocks and temperature."""
    rounds = [[graph.replay_us() for graph in graphs] for _ in range(WARM_REPLAYS + TIMED_REPLAYS)]
    return [statistics.median(times) for times in zip(*rounds[WARM_REPLAYS:], strict=True)]


@contextmanager
def gpu_lock(*, exclusive: bool) -> Iterator[None]:
    """Shared among a user's processes while they prepare, and exclusive while one of them times."""
    with Path(tempfile.gettempdir(), f"ck-moe-timing-{os.getuid()}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
