"""One shape's cells: build both sides, check their answers, then time them."""

import traceback
from collections.abc import Callable
from pathlib import Path

import torch
from vllm.v1.worker.workspace import lock_workspace

from vllm_ck_moe.bench.layers import VllmLayer, build_sides, vllm_context
from vllm_ck_moe.bench.results import Cell, Side, one_line
from vllm_ck_moe.bench.shapes import SKEWS, Job
from vllm_ck_moe.bench.timing import CapturedCalls, median_us
from vllm_ck_moe.bench.workload import PlainLayer, Workload

Graphs = dict[str, CapturedCalls]


def prepare(
    job: Job, folder: Path, device: torch.device, advance: Callable[[], None]
) -> tuple[dict[str, Side], list[tuple[Cell, Graphs]]]:
    """Capture and check every cell. `advance` is called after each has compiled."""
    with vllm_context(job, folder, device):
        torch.manual_seed(0)
        plain = PlainLayer.random(job.shape, getattr(torch, job.dtype), device)
        sides = build_sides(plain, job.stock_backend)
        cells = []
        for routing, tokens in job.cells:
            workload = Workload.random(plain, tokens, SKEWS[routing])
            failure = _first_call(sides, workload)
            cells.append((Cell(job.name, routing, tokens, floor_us=workload.floor_us, failure=failure), workload))
            advance()

        working = sorted((workload for cell, workload in cells if not cell.failure), key=lambda each: -len(each.x))
        costs = {name: copies[0].cost(working[0]) for name, copies in sides.items() if working}
        # Graphs capture the workspace's address, so it must be back at its full size first.
        for workload in working:
            for copies in sides.values():
                copies[0](workload.x, workload.logits[0])
        lock_workspace()
        return costs, [(cell, _capture(cell, sides, workload)) for cell, workload in cells]


def _first_call(sides: dict[str, list[VllmLayer]], workload: Workload) -> str | None:
    """Why the cell cannot run, if so: a kernel that does not compile should cost only the cells that use it."""
    for name, copies in sides.items():
        try:
            copies[0](workload.x, workload.logits[0])
        except Exception as error:
            traceback.print_exc()
            return f"{name} failed at {len(workload.x)} tokens: {one_line(error)}"
    return None


def _capture(cell: Cell, sides: dict[str, list[VllmLayer]], workload: Workload) -> Graphs:
    if cell.failure:
        return {}
    graphs = {name: CapturedCalls(copies, workload) for name, copies in sides.items()}
    cell.judge(ours=graphs["ours"].error, stock=graphs["stock"].error)
    return graphs


def timed(cell: Cell, graphs: Graphs) -> Cell:
    if not cell.failure:
        cell.ours_us, cell.stock_us = median_us([graphs["ours"], graphs["stock"]])
    return cell
