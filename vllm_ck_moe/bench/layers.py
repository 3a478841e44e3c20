"""vLLM's own MoE layer outside an engine, built once with our kernels and once with stock's."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from vllm.config import CompilationConfig, CompilationMode, VllmConfig, get_current_vllm_config, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

import ck_moe
from vllm_ck_moe import register
from vllm_ck_moe.bench.results import Side
from vllm_ck_moe.bench.shapes import Job
from vllm_ck_moe.bench.workload import PlainLayer, Workload, cold_copies
from vllm_ck_moe.report import describe_layer
from vllm_ck_moe.settings import override_mode


@contextmanager
def vllm_context(job: Job, folder: Path, device: torch.device) -> Iterator[None]:
    """What an engine sets up around its layers. `folder` takes the process group's rendezvous file."""
    with override_mode("require"):  # Whatever VLLM_CK_MOE says.
        register()
    config = VllmConfig(compilation_config=CompilationConfig(mode=CompilationMode.NONE))
    config.scheduler_config.max_num_batched_tokens = max(job.tokens)
    with set_current_vllm_config(config), torch.inference_mode():
        init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        init_workspace_manager(device)
        yield


class VllmLayer:
    """One layer as a model would build and load it, called from logits to combined output."""

    def __init__(self, plain: PlainLayer, index: int, *, ours: bool, backend: str = "auto") -> None:
        self._ours, self._config = ours, get_current_vllm_config()
        self._config.kernel_config.moe_backend = backend
        with override_mode("require" if ours else "off"), set_default_torch_dtype(plain.w13.dtype), plain.w13.device:
            self.runner = FusedMoEFactory(prefix=f"model.layers.{index}.mlp.experts", **_layer_arguments(plain))
            experts = self.runner.routed_experts
            _load(experts, plain)
            experts.quant_method.process_weights_after_loading(experts)
        report = describe_layer(self.runner)
        if (report.experts, report.routing) != (ours, ours):
            raise RuntimeError(f"{'our' if ours else 'the stock'} side does not run the expected kernels: {report}")

    def __call__(self, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        with set_forward_context(None, self._config, num_tokens=len(x)):
            return self.runner(x, logits)

    def cost(self, workload: Workload) -> Side:
        """Workspace is a call's peak memory beyond its output, in vLLM's workspace or not. That starts afresh here."""
        reset_workspace_manager()
        init_workspace_manager(workload.x.device)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        output_bytes = self(workload.x, workload.logits[0]).nbytes
        workspace_bytes = torch.cuda.max_memory_allocated() - before - output_bytes
        experts = self.runner.routed_experts
        method = experts.quant_method
        kernels = ck_moe.plan_source(method.problem()) if self._ours else type(method.moe_kernel.fused_experts).__name__
        return Side(kernels, sum(weight.untyped_storage().nbytes() for weight in experts.parameters()), workspace_bytes)


def build_sides(plain: PlainLayer, stock_backend: str) -> dict[str, list[VllmLayer]]:
    """For ours and for stock, enough copies of the layer to keep L2 cold."""
    count = cold_copies(plain.shape)
    return {
        "ours": [VllmLayer(plain, index, ours=True) for index in range(count)],
        "stock": [VllmLayer(plain, count + index, ours=False, backend=stock_backend) for index in range(count)],
    }


def _layer_arguments(plain: PlainLayer) -> dict[str, Any]:
    shape, grouped = plain.shape, plain.shape.num_groups > 1
    return {
        "num_experts": shape.experts,
        "top_k": shape.top_k,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "scoring_func": shape.scoring,
        "renormalize": shape.renormalize,
        "e_score_correction_bias": plain.routing.bias,
        "use_grouped_topk": grouped,
        "num_expert_group": shape.num_groups if grouped else None,
        "topk_group": shape.top_groups if grouped else None,
        "activation": shape.activation,
        "swiglu_limit": shape.limit,
        "swiglu_alpha": shape.alpha,
        "swiglu_beta": shape.beta,
        "activation_situ_beta": shape.gate_cap,
        "activation_situ_linear_beta": shape.up_cap,
        "has_bias": shape.expert_bias,
        "apply_router_weight_on_input": shape.weight_on_input,
    }


def _load(experts: Any, plain: PlainLayer) -> None:
    """Fill the layer as vLLM's loaders do. Some back ends pad the intermediate size, with zeros."""
    shape = plain.shape
    halves = 2 if shape.gated else 1
    for target, source in ((experts.w13_weight, plain.w13), (getattr(experts, "w13_bias", None), plain.w13_bias)):
        if target is None or source is None:
            continue
        if shape.activation == "swigluoai":  # Its gate and up rows alternate.
            by_half = target.zero_().unflatten(1, (-1, halves)).transpose(1, 2)
        else:
            by_half = target.zero_().unflatten(1, (halves, -1))
        by_half[:, :, : shape.intermediate] = source.unflatten(1, (halves, -1))
    experts.w2_weight.zero_()[..., : shape.intermediate] = plain.w2
    if plain.w2_bias is not None:
        experts.w2_bias.copy_(plain.w2_bias)
