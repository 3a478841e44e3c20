"""What a call costs the host outside a CUDA graph. Imports no vLLM."""

import statistics
from collections.abc import Callable, Sequence
from time import perf_counter

import torch

BUDGET_SECONDS = 0.03
# A call is a dozen launches or so, and CUDA's queue holds about a thousand, so no launch waits for room.
FEWEST_ROUNDS, MOST_ROUNDS = 2, 20


def median_host_us(calls: Sequence[Callable[[], object]], gpu_us: float) -> list[float]:
    """Each call's median time to enqueue, over rounds in which they take turns. A round keeps the GPU `gpu_us` busy."""

    def host_us(call: Callable[[], object]) -> float:
        start = perf_counter()
        call()
        return 1e6 * (perf_counter() - start)

    torch.cuda.synchronize()
    rounds: list[list[float]] = []
    spent_us = 0.0
    while len(rounds) < FEWEST_ROUNDS or (len(rounds) < MOST_ROUNDS and spent_us + gpu_us < 1e6 * BUDGET_SECONDS):
        rounds.append([host_us(call) for call in calls])
        spent_us += max(sum(rounds[-1]), gpu_us)
    torch.cuda.synchronize()
    # The first round may have to get memory from the driver.
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
