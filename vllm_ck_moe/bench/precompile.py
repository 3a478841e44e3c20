"""Fills Triton's cache with our quantized kernels while the workers import vLLM and compile stock's."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Iterator

import torch

import ck_moe
from ck_moe.launch import Device, Launch, describe, recording
from vllm_ck_moe.bench.codes import our_scheme
from vllm_ck_moe.bench.shapes import Job
from vllm_ck_moe.bench.workload import activation_of, routing_of


@contextlib.contextmanager
def precompiling(jobs: list[Job]) -> Iterator[None]:
    """Uses the cores that the workers leave. A kernel that fails here fails in its worker too, which reports it."""
    tasks = [(job, tokens) for job in jobs if our_scheme(job) for tokens in job.tokens]
    cores = min(len(tasks), len(os.sched_getaffinity(0)) - len(jobs))
    if cores < 1:
        yield
        return
    with multiprocessing.get_context("spawn").Pool(cores) as pool:
        # Workers start from the fewest tokens, so the two meet in the middle.
        pool.starmap_async(_compile, sorted(tasks, key=lambda task: -task[1]), chunksize=1)
        yield


def _compile(job: Job, tokens: int) -> None:
    for each in launches(job, tokens, describe(torch.device("cuda", 0))):
        each.kernel.warmup(*each.args, grid=each.grid, **each.options)


def launches(job: Job, tokens: int, device: Device) -> list[Launch]:
    """Those of one call of a quantized layer, on tensors with no memory behind them."""
    shape, scheme = job.shape, our_scheme(job)
    assert scheme
    dtype, empty = scheme.dtype, functools.partial(torch.empty, device="meta")
    tensors = {}
    for name, layout in zip(("w13", "w2"), scheme.layouts(shape.hidden, shape.intermediate, shape.gated), strict=True):
        tensors[name] = empty(shape.experts, *layout.shape, dtype=torch.int32)
        tensors[f"{name}_scales"] = empty(shape.experts, *layout.scales_shape, dtype=layout.scales_dtype)
        if shape.expert_bias:
            tensors[f"{name}_bias"] = empty(shape.experts, layout.halves * layout.rows, dtype=dtype)
    experts = ck_moe.Experts(
        hidden=shape.hidden, intermediate=shape.intermediate, activation=activation_of(shape), scheme=scheme, **tensors
    )
    x, logits = empty(tokens, shape.hidden, dtype=dtype), empty(tokens, shape.experts, dtype=dtype)
    with recording(device) as recorded:
        ck_moe.fused_moe(x, experts, logits, routing_of(shape, "meta"), weight_on_input=shape.weight_on_input)
    return recorded
