"""Compiles, on a layer's first call, every kernel that a later call like it can need.

vLLM's first call is its profiling run, so this sees the real dtypes and optional arguments, and the memory that it
uses is counted.
"""

import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.utils.math_utils import cdiv, next_power_of_2

import ck_moe
from ck_moe.gate import GATE_TOKENS, gate_logits
from ck_moe.launch import Device, describe, is_live, recording
from vllm_ck_moe.settings import LOGGER

logger = init_logger(LOGGER)

_COMPILING_THREADS = 6  # More do not help: a third of a compilation holds Python's lock.

_warmed: set[Hashable] = set()


def most_tokens(moe: FusedMoEConfig) -> int:
    """The most rows that a token-major dispatch can bring to one rank."""
    parallel, each = moe.moe_parallel_config, cdiv(moe.max_num_tokens, moe.sp_size)
    if parallel.use_deepep_v2_kernels:
        each = min(next_power_of_2(each), moe.max_num_tokens)
    every_rank_sends = parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
    return each * (moe.ep_size if every_rank_sends else moe.sp_size * moe.dp_size * moe.pcp_size)


def warm_up(
    run: Callable[..., object],
    rows: tuple[torch.Tensor | None, ...],
    experts: ck_moe.Experts,
    problem: ck_moe.Problem,
    max_tokens: int,
    variant: Hashable,
) -> None:
    """Call `run` on zeros shaped like `rows`, at each token count. `variant` is all else that selects a kernel."""

    def run_on_zeros(tokens: int) -> None:
        run(*(None if tensor is None else tensor.new_zeros(tokens, *tensor.shape[1:]) for tensor in rows))

    variant = variant, *(None if tensor is None else tensor.dtype for tensor in rows)
    _once(run_on_zeros, ck_moe.warmup_token_counts, experts, problem, max_tokens, variant, "tokens")


def warm_up_batched(run: Callable[[int], None], experts: ck_moe.Experts, rows: int, dtype: torch.dtype) -> None:
    """Call `run` with each value of `expected_rows` that has kernels of its own, for input in `dtype`."""
    _once(run, ck_moe.batched_warmup_rows, experts, experts.problem(1), rows, dtype, "rows an expert")


def warm_up_gate(weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> None:
    key = weight.shape, weight.dtype, None if bias is None else bias.dtype, dtype
    if key not in _warmed and _can_compile(describe(weight.device)):
        for tokens in GATE_TOKENS:
            gate_logits(weight.new_zeros(tokens, weight.shape[1]), weight, bias, dtype)
        _warmed.add(key)


def _once(
    run: Callable[[int], None],
    sizes: Callable[[ck_moe.Problem, int], Iterable[int]],
    experts: ck_moe.Experts,
    problem: ck_moe.Problem,
    most: int,
    variant: Hashable,
    unit: str,
) -> None:
    key = problem, most, variant, experts.activation, experts.w13_bias is None, experts.w2_bias is None
    if key in _warmed or not _can_compile(problem.device):
        return
    start = time.perf_counter()
    # Largest first, so that the workspace is allocated once.
    ordered = sorted(sizes(problem, most), reverse=True)
    if is_live():
        compile_side_by_side(run, ordered, problem.device)
    for size in ordered:
        run(size)
    _warmed.add(key)
    logger.info("ck-moe warmed up its kernels for 1 to %d %s in %.1f s", most, unit, time.perf_counter() - start)


def compile_side_by_side(run: Callable[[int], None], sizes: Iterable[int], device: Device) -> None:
    """Compiles what `run` would launch. A kernel that fails here fails again, and aloud, when it is launched."""
    with ThreadPoolExecutor(_COMPILING_THREADS) as threads, triton.AsyncCompileMode(threads, ignore_errors=True):
        for size in sizes:
            with recording(device) as launches:
                run(size)
            while launches:  # Popping frees their tensors, which would count as the model's peak memory.
                launches.pop(0).compile()


def _can_compile(device: Device) -> bool:
    return device.arch != "interpreter" and not torch.cuda.is_current_stream_capturing()
