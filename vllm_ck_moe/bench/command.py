"""Running a list of jobs behind a progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec

import torch
import triton
from rich.console import Console
from rich.progress import Progress

from vllm_ck_moe.bench.codes import our_scheme
from vllm_ck_moe.bench.precompile import precompiling
from vllm_ck_moe.bench.results import Report, ShapeResult
from vllm_ck_moe.bench.shapes import Job
from vllm_ck_moe.bench.workers import STEPS_PER_CELL, benchmark_shape, run_wave, waves
from vllm_ck_moe.bench.workload import activation_of, routing_of


def check(jobs: list[Job]) -> None:
    """Raise ValueError for what would fail every worker alike, before any starts."""
    for job in jobs:
        try:
            activation_of(job.shape)
            routing_of(job.shape, "cpu").check(job.shape.experts)
            if scheme := our_scheme(job):
                scheme.check(job.shape.hidden, job.shape.intermediate)
        except ValueError as error:
            raise ValueError(f"{job.name}: {error}") from error
    check_machine("bench", needs_vllm="bench")


def check_machine(command: str, needs_vllm: str | None) -> None:
    """`needs_vllm` names what does, if anything."""
    if not torch.cuda.is_available():
        raise ValueError(f"{command} needs a GPU, and torch finds none")
    if triton.knobs.runtime.interpret:
        raise ValueError(f"{command} cannot time interpreted kernels; unset TRITON_INTERPRET")
    if needs_vllm and find_spec("vllm") is None:
        raise ValueError(f"{needs_vllm} needs vLLM; install this package with its `vllm` extra")


def environment(**settings: str) -> dict[str, str]:
    versions = {package: version(package) for package in ("vllm", "torch", "triton") if find_spec(package)}
    return {"gpu": torch.cuda.get_device_name(0), **settings, **versions}


@contextmanager
def progress_bar(cells: int) -> Iterator[Callable[[], None]]:
    """Yields the function that advances it."""
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Compiling, checking and timing", total=STEPS_PER_CELL * cells)
        yield lambda: progress.advance(task)


def run(jobs: list[Job], most_at_once: int, timeout: int) -> Report:
    report = Report(environment(dtype=jobs[0].dtype), [])
    free_bytes, _ = torch.cuda.mem_get_info(0)
    with progress_bar(sum(len(job.cells) for job in jobs)) as advance:
        for wave in waves(jobs, free_bytes, most_at_once):
            results = [ShapeResult(job) for job in wave]
            with precompiling(wave):
                run_wave(results, timeout, advance, benchmark_shape)
            report.shapes.extend(results)
    return report
