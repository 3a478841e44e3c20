"""One shape's cells: build both sides, check their answers, then time them."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.v1.worker.workspace import lock_workspace

from vllm_ck_moe.bench.host_time import median_host_us
from vllm_ck_moe.bench.layers import VllmLayer, build_sides, vllm_context
from vllm_ck_moe.bench.results import Cell, Side, one_line
from vllm_ck_moe.bench.shapes import SKEWS, Job
from vllm_ck_moe.bench.timing import CapturedCalls, median_us
from vllm_ck_moe.bench.workload import Workload, random_layer

Sides = dict[str, list[VllmLayer]]
Graphs = dict[str, CapturedCalls]
HostTimer = Callable[[float], list[float]]  # the two sides' time on the GPU -> ours and stock's on the host


def prepare(
    job: Job, folder: Path, device: torch.device, advance: Callable[[], None]
) -> tuple[dict[str, Side], list[tuple[Cell, Graphs, HostTimer]]]:
    """Capture and check every cell. `advance` is called after each has compiled."""
    with vllm_context(job, folder, device):
        sides, workloads = build(job, device)
        cells = [
            (Cell(job.name, routing, tokens, job.format, floor_us=workload.floor_us), workload)
            for (routing, tokens), workload in zip(job.cells, workloads, strict=True)
        ]
        # Stock goes first, while another process compiles our kernels into Triton's cache.
        for name in ("stock", "ours"):
            for cell, workload in cells:
                with _failing_alone(cell, name):
                    sides[name][0](workload.x, workload.logits[0])
                if name == "ours":
                    advance()

        working = sorted((workload for cell, workload in cells if not cell.failure), key=lambda each: -len(each.x))
        costs = {name: copies[0].cost(working[0]) for name, copies in sides.items() if working}
        # Graphs capture the workspace's address, so it must be back at its full size first.
        for workload in working:
            for copies in sides.values():
                copies[0](workload.x, workload.logits[0])
        lock_workspace()
        pool = torch.cuda.graph_pool_handle()
        graphs: list[Graphs] = [{} for _ in cells]
        # The largest goes first, so that the others fit in its memory.
        for (cell, workload), captured in sorted(zip(cells, graphs, strict=True), key=lambda each: -each[0][0].tokens):
            for name, copies in sides.items():
                if not cell.failure:
                    with _failing_alone(cell, name):
                        captured[name] = CapturedCalls(copies, workload, pool)
            if not cell.failure:
                cell.judge(ours=captured["ours"].error, stock=captured["stock"].error)
        return costs, [
            (cell, captured, partial(time_host, get_current_vllm_config(), sides, workload))
            for (cell, workload), captured in zip(cells, graphs, strict=True)
        ]


def build(job: Job, device: torch.device) -> tuple[Sides, list[Workload]]:
    """Both sides, and a workload for each cell. The unshuffled weights are freed on return."""
    torch.manual_seed(0)
    layer = random_layer(job, device)
    return build_sides(layer, job), Workload.several(layer, [(tokens, SKEWS[routing]) for routing, tokens in job.cells])


@contextmanager
def _failing_alone(cell: Cell, side: str) -> Iterator[None]:
    """A kernel that does not compile should cost only the cells that use it."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        cell.failure = cell.failure or f"{side} failed at {cell.tokens} tokens: {one_line(error)}"


def time_host(config: VllmConfig, sides: Sides, workload: Workload, gpu_us: float) -> list[float]:
    """An engine sets the forward context once for all its layers, so that is not timed."""
    calls = [partial(sides[name][0].runner, workload.x, workload.logits[0]) for name in ("ours", "stock")]
    with torch.inference_mode(), set_forward_context(None, config, num_tokens=len(workload.x)):
        return median_host_us(calls, gpu_us)


def timed(cell: Cell, graphs: Graphs, host_timer: HostTimer) -> Cell:
    if not cell.failure:
        cell.ours_us, cell.stock_us = median_us([graphs["ours"], graphs["stock"]])
        cell.ours_host_us, cell.stock_host_us = host_timer(cell.ours_us + cell.stock_us)
        torch.cuda.empty_cache()  # The next process to time needs room for its own eager calls.
    return cell
