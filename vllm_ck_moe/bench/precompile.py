"""Fills Triton's cache with our quantized kernels while the workers import vLLM and compile stock's."""

import contextlib
import multiprocessing
import os
from collections.abc import Iterator

import torch

from ck_moe.launch import describe
from vllm_ck_moe.bench.codes import our_scheme
from vllm_ck_moe.bench.hashes import hash_kernels
from vllm_ck_moe.bench.shapes import Job
from vllm_ck_moe.bench.target import Target


@contextlib.contextmanager
def precompiling(jobs: list[Job]) -> Iterator[None]:
    """Uses the cores that the workers leave. A kernel that fails here fails in its worker too, which reports it."""
    tasks = [(job, tokens) for job in jobs if our_scheme(job) for tokens in job.tokens]
    cores = min(len(tasks), len(os.sched_getaffinity(0)) - len(jobs))
    if cores < 1:
        yield
        return
    with multiprocessing.get_context("spawn").Pool(cores, hash_kernels) as pool:
        # Workers start from the fewest tokens, so the two meet in the middle.
        pool.starmap_async(_compile, sorted(tasks, key=lambda task: -task[1]), chunksize=1)
        yield


def _compile(job: Job, tokens: int) -> None:
    for each in Target.of_job(job, describe(torch.device("cuda", 0))).launches(tokens):
        each.compile()
