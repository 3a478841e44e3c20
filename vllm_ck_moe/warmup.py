"""Compiles, on a layer's first call, every kernel that a later call like it can need.

vLLM's first call is its profiling run, so this sees the real dtypes and optional arguments, and the memory that it
uses is counted.
"""

import time
from collections.abc import Callable, Hashable

import torch
from vllm.logger import init_logger

import ck_moe
from vllm_ck_moe.settings import LOGGER

logger = init_logger(LOGGER)

_warmed: set[Hashable] = set()


def warm_up(
    run: Callable[..., torch.Tensor],
    rows: tuple[torch.Tensor | None, ...],
    problem: ck_moe.Problem,
    max_tokens: int,
    variant: Hashable,
) -> None:
    """Call `run` on zeros shaped like `rows`, at each token count. `variant` is all else that selects a kernel."""
    key = problem, max_tokens, variant, *(None if tensor is None else tensor.dtype for tensor in rows)
    if key in _warmed or not _can_compile(problem):
        return
    start, counts = time.perf_counter(), ck_moe.warmup_token_counts(problem, max_tokens)
    # Largest first, so that the workspace is allocated once.
    for tokens in sorted(counts, reverse=True):
        run(*(None if tensor is None else tensor.new_zeros(tokens, *tensor.shape[1:]) for tensor in rows))
    _warmed.add(key)
    seconds = time.perf_counter() - start
    logger.info("ck-moe warmed up its kernels for 1 to %d tokens in %.1f s", max_tokens, seconds)


def _can_compile(problem: ck_moe.Problem) -> bool:
    return problem.device.arch != "interpreter" and not torch.cuda.is_current_stream_capturing()
