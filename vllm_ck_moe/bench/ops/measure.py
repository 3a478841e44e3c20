"""One process's shapes: capture and check both sides of each, then time them with L2 cold."""

import collections
import functools
import importlib
import math
import time
import traceback
from pathlib import Path
from typing import Any

import torch

from vllm_ck_moe.bench.ops.catalog import OPS, OpJob
from vllm_ck_moe.bench.ops.results import SIDES, OpCell
from vllm_ck_moe.bench.ops.shapes import OpShape
from vllm_ck_moe.bench.ops.trial import Trial
from vllm_ck_moe.bench.results import as_figure, describe_error, one_line
from vllm_ck_moe.bench.timing import Graph, median_us
from vllm_ck_moe.bench.workers import PROCESS_BYTES, Send, holding_gpu

_COLD_BYTES = 200_000_000  # four times an H100's L2
_MOST_COPIES, _FEWEST_CALLS = 32, 4
_LONGEST_REST_SECONDS = 0.01


def cold_copies(shape: OpShape) -> int:
    """Enough to push one another out of L2, or else one for each call."""
    return min(_MOST_COPIES, math.ceil(_COLD_BYTES / shape.work.moved_bytes))


def gpu_bytes(job: OpJob) -> int:
    """An estimate: the copies of every shape, and the largest one's outputs and originals."""
    held = [cold_copies(shape) * shape.work.moved_bytes for shape in job.cells]
    return PROCESS_BYTES + (1 + OPS[job.op].shuffles) * sum(held) + 2 * max(held)


def new_trial(op: str, shape: OpShape, device: torch.device) -> Trial:
    module, function = OPS[op].trial.split(".")
    torch.manual_seed(0)
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)(shape, device)


def benchmark_op(job: OpJob, folder: Path, send: Send, timeout: int) -> None:
    device, prepared = torch.device("cuda", 0), []
    with holding_gpu(timeout, exclusive=False):
        capturer = Capturer()
        # The largest goes first, so that the others fit in its memory.
        for shape in sorted(job.cells, key=lambda shape: -shape.work.moved_bytes):
            prepared.append(capturer.prepare(job.op, shape, device))
            torch.cuda.empty_cache()
            send(None)
        interlude = Interlude(device)
    with holding_gpu(timeout, exclusive=True):
        for cell, graphs in prepared:
            for side, us in zip(graphs, median_us(list(graphs.values()), interlude), strict=True):
                setattr(cell, f"{side}_us", us)
            send(cell)


class Interlude:
    """What comes before each replay."""

    def __init__(self, device: torch.device) -> None:
        self._filler = torch.ones(_COLD_BYTES // 4, device=device)
        self._ended = time.monotonic()

    def __call__(self) -> None:
        # Resting as long as the last replay took keeps the GPU from its power limit, where clocks depend on history.
        time.sleep(min(time.monotonic() - self._ended, _LONGEST_REST_SECONDS))
        self._filler.sum()  # It empties L2 of the graph's inputs, and keeps the GPU busy while the graph is launched.
        self._ended = time.monotonic()


class Capturer:
    """Captures graphs that share their temporary memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def prepare(self, op: str, shape: OpShape, device: torch.device) -> tuple[OpCell, dict[str, Graph]]:
        """The graph of each side that ran and was right. The cell says what became of any other."""
        print(f"Preparing {shape.name}", flush=True)  # for the log
        began, cell, graphs, failures = time.monotonic(), OpCell.of(op, shape), {}, []
        trial = functools.cache(lambda: new_trial(op, shape, device))
        for side in SIDES:
            try:
                graph = self._capture(trial(), side, cold_copies(shape))
            except Exception as error:
                traceback.print_exc()
                failures.append(f"{side} failed: {one_line(error)}")
            else:
                setattr(cell, f"{side}_error", as_figure(graph.error))
                if graph.error.within(trial().bound_of(side)):
                    graphs[side] = graph
                    continue
                failures.append(describe_error(side, graph.error))
            self._pool = torch.cuda.graph_pool_handle()  # A pool cannot be used again once its last graph is gone.
        cell.failure, cell.prepare_seconds = "; ".join(failures) or None, time.monotonic() - began
        return cell, graphs

    def _capture(self, trial: Trial, side: str, count: int) -> Graph:
        copies = [getattr(trial, side).new_call() for _ in range(count)]
        calls = count * math.ceil(_FEWEST_CALLS / count)

        def call_all() -> Any:
            # Outputs rotate too, or each call would write over the last one's while that is still in L2.
            outputs: collections.deque[Any] = collections.deque()
            for index in range(calls):
                if index >= count:
                    outputs.popleft()
                outputs.append(copies[index % count]())
            return outputs[-1]

        return Graph(call_all, calls, lambda output: trial.error(side, output), self._pool)
