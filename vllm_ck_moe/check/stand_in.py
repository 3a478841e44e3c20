"""Makes this process look to vLLM like one with a GPU, as far as building a model goes. There is no way back."""

import atexit
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from vllm_ck_moe.check.gpus import Gpu

# They link to the GPU's driver. Layers look their ops up as they are built, but call none.
_EXTENSIONS = (
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm._deepselect_C",
    "vllm._flashkda_C",
    "vllm._flashmla_C",
    "vllm._flashmla_extension_C",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
)
# The machine that serves may have all-to-all libraries that this one lacks.
_LIBRARIES = ("deep_ep", "nixl_ep")
_NAMESPACES = ("_C", "_moe_C", "_flashkda_C")
_MEMORY = 80 << 30

# What torch.cuda.get_device_properties returns.
card = SimpleNamespace(total_memory=_MEMORY, is_integrated=False)


def pose_as(gpu: Gpu) -> None:
    """vLLM's ROCm platform cannot be imported without ROCm, so an AMD GPU gets the layers of an H100."""
    major, minor = divmod(90 if gpu.is_amd else int(gpu.arch.removeprefix("sm")), 10)
    sizes = {"multi_processor_count": gpu.processors, "shared_memory_per_block_optin": gpu.shared_memory}
    vars(card).update(sizes, name=gpu.name, arch=gpu.arch, major=major, minor=minor)
    _install()


@functools.cache
def _install() -> None:
    if "vllm" in sys.modules:
        raise RuntimeError("check needs a process that has not imported vLLM")
    # What vLLM learns of its models here must not reach a real server's cache.
    cache = tempfile.mkdtemp(prefix="ck-moe-check-")
    atexit.register(shutil.rmtree, cache, ignore_errors=True)
    os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_CACHE_ROOT=cache, VLLM_HOST_IP="127.0.0.1")
    _pretend_compiled_ops()

    import vllm.platforms
    from vllm.utils import import_utils

    _answer_for_the_gpu()
    import_utils.deep_ep_v2_unavailable_reason = lambda: None
    vllm.platforms.resolve_current_platform_cls_qualname = lambda: "vllm_ck_moe.check.platform.StandInPlatform"

    from vllm.model_executor.models import registry

    from vllm_ck_moe import facts

    registry._run_in_subprocess = lambda inspect: inspect()  # Another process would take long, and see no GPU.
    facts.device_arch = lambda: card.arch


def _pretend_compiled_ops() -> None:
    sys.modules.update({name: mock.Mock() for name in _EXTENSIONS})
    for name in _LIBRARIES:
        sys.modules[name] = mock.MagicMock(__spec__=ModuleSpec(name, None), topk_idx_t=torch.int64)
    vars(torch.ops).update({name: mock.Mock() for name in _NAMESPACES})
    register_fake = torch.library.register_fake

    def register_unless_pretended(op: Any, *args: Any, **kwargs: Any) -> Any:
        pretended = isinstance(op, str) and op.partition("::")[0] in _NAMESPACES
        return (lambda function: function) if pretended else register_fake(op, *args, **kwargs)

    torch.library.register_fake = register_unless_pretended


def _answer_for_the_gpu() -> None:
    cuda: Any = torch.cuda
    cuda.is_available, cuda.device_count = lambda: False, lambda: 0  # Nothing may turn to a real one.
    cuda.get_device_properties = lambda device=None: card
    cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    cuda.Stream = cuda.Event = cuda.current_stream = torch.Event = torch.Stream = _Idle  # type: ignore[misc, assignment]


class _Idle:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


class NoMemory(TorchFunctionMode):
    """Tensors that are meant for the GPU get shapes only."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return args[0].to("meta")
        if function is torch.Tensor.to:
            args = tuple(map(_off_the_gpu, args))
        if "device" in kwargs:
            kwargs["device"] = _off_the_gpu(kwargs["device"])
        return function(*args, **kwargs)


def _off_the_gpu(device: Any) -> Any:
    on_gpu = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
    return "meta" if on_gpu else device
