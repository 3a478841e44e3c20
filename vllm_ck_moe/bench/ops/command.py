"""Running the jobs of `--op`."""

from collections.abc import Callable

import torch

from vllm_ck_moe.bench.command import check_machine, environment, progress_bar
from vllm_ck_moe.bench.ops.catalog import OpJob
from vllm_ck_moe.bench.ops.measure import benchmark_op, gpu_bytes
from vllm_ck_moe.bench.ops.results import OpReport, OpResult
from vllm_ck_moe.bench.workers import run_wave, waves


def check(jobs: list[OpJob]) -> None:
    """Raise ValueError for what would fail every worker alike, before any starts."""
    needing = (f"the peer of {job.op}" for job in jobs if any(shape.needs_vllm for shape in job.cells))
    check_machine("bench", needs_vllm=next(needing, None))


def run(jobs: list[OpJob], most_at_once: int, timeout: int, save: Callable[[OpReport], None]) -> OpReport:
    """`save` is given the report as it grows, so that a run which is cut short keeps what it has timed."""
    report = OpReport(environment(), [])
    free_bytes, _ = torch.cuda.mem_get_info(0)
    with progress_bar(sum(len(job.cells) for job in jobs)) as advance:

        def step() -> None:
            advance()
            save(report)

        for wave in waves(jobs, free_bytes, most_at_once, gpu_bytes):
            results = [OpResult(job) for job in wave]
            report.results.extend(results)
            run_wave(results, timeout, step, benchmark_op)
    return report
