"""What vLLM's expert load balancer (EPLB) needs of a GPU."""

import functools
import importlib.util
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.model_executor.layers.fused_moe.router import base_router


@functools.cache
def map_ids_to_replicas() -> None:
    """On a CPU vLLM's routers ignore the placement. Read their module again as on a GPU, and take its Triton kernel."""
    as_on_a_gpu = importlib.util.module_from_spec(base_router.__spec__)
    with mock.patch("vllm.platforms.current_platform", SimpleNamespace(is_cuda_alike=lambda: True)):
        base_router.__loader__.exec_module(as_on_a_gpu)
    base_router.eplb_map_to_physical_and_record = as_on_a_gpu.eplb_map_to_physical_and_record


def let_events_tell_time() -> None:
    """The balancer logs how long a rearrangement took, by events that the CPU worker has replaced."""
    torch.Event.elapsed_time = lambda start, end: 0.0  # type: ignore[method-assign, assignment]
