"""vLLM's CPU platform, less the compiled ops that the CUDA wheel lacks."""

from types import SimpleNamespace
from typing import Any

from vllm.platforms.cpu import CpuPlatform


class NoGpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """There are none to import."""

    @classmethod
    def supports_eplb(cls) -> bool:
        return True

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return "no_gpu.attention.TorchAttentionBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "no_gpu.worker.GlooCommunicator"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        vllm_config.parallel_config.worker_cls = "no_gpu.worker.NoGpuWorker"
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False


def build_cuda_routers() -> None:
    """On a CPU vLLM has one router class of its own. Have it build the CUDA ones, which the plugin takes over."""
    from vllm.model_executor.layers.fused_moe.router import router_factory

    router_factory.current_platform = SimpleNamespace(is_cpu=lambda: False)
