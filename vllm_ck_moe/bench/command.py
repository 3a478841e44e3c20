"""Running a list of jobs behind a progress bar."""

from importlib.metadata import version
from importlib.util import find_spec

import torch
import triton
from rich.console import Console
from rich.progress import Progress

from vllm_ck_moe.bench.codes import our_scheme
from vllm_ck_moe.bench.precompile import precompiling
from vllm_ck_moe.bench.results import Report
from vllm_ck_moe.bench.shapes import Job
from vllm_ck_moe.bench.workers import STEPS_PER_CELL, run_wave, waves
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
    if not torch.cuda.is_available():
        raise ValueError("bench needs a GPU, and torch finds none")
    if triton.knobs.runtime.interpret:
        raise ValueError("bench cannot time interpreted kernels; unset TRITON_INTERPRET")
    if find_spec("vllm") is None:
        raise ValueError("bench needs vLLM; install this package with its `vllm` extra")


def run(jobs: list[Job], most_at_once: int, timeout: int) -> Report:
    environment = {
        "gpu": torch.cuda.get_device_name(0),
        "dtype": jobs[0].dtype,
        **{package: version(package) for package in ("vllm", "torch", "triton")},
    }
    free_bytes, _ = torch.cuda.mem_get_info(0)
    results = []
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(
            "Compiling, checking and timing", total=STEPS_PER_CELL * sum(len(job.cells) for job in jobs)
        )
        for wave in waves(jobs, free_bytes, most_at_once):
            with precompiling(wave):
                results += run_wave(wave, timeout, lambda: progress.advance(task))
    return Report(environment, results)
