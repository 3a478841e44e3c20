"""vLLM's own MoE layer outside an engine, built once with our kernels and once with stock's."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

import ck_moe
from vllm_ck_moe import register
from vllm_ck_moe.bench import checkpoint
from vllm_ck_moe.bench.results import Side
from vllm_ck_moe.bench.shapes import Job
from vllm_ck_moe.bench.workload import Layer, PlainLayer, Workload, cold_copies
from vllm_ck_moe.report import describe_layer
from vllm_ck_moe.settings import override_mode, override_packing

_MODEL_LENGTH = 2048


def _engine_config(job: Job, folder: Path) -> VllmConfig:
    (folder / "config.json").write_text(json.dumps(checkpoint.model_config(job)))
    # Given only a model's name, vLLM starts a second Python to inspect its class.
    for model in (GptOssForCausalLM, Qwen3MoeForCausalLM):
        ModelRegistry.register_model(model.__name__, model)
    config = EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        max_model_len=_MODEL_LENGTH,
        max_num_batched_tokens=max(*job.tokens, _MODEL_LENGTH),
        enforce_eager=True,
    ).create_engine_config()
    config.compilation_config.fast_moe_cold_start = False  # It counts on a model that calls each layer once.
    return config


@contextmanager
def vllm_context(job: Job, folder: Path, device: torch.device) -> Iterator[None]:
    """What an engine sets up around its layers. `folder` takes the model's config and a rendezvous file."""
    with override_mode("require"):  # Whatever VLLM_CK_MOE says.
        register()
    with set_current_vllm_config(_engine_config(job, folder)), torch.inference_mode():
        init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        init_workspace_manager(device)
        yield


class VllmLayer:
    """One layer as a model would build and load it, called from logits to combined output."""

    def __init__(self, layer: Layer, index: int, *, ours: bool, backend: str = "auto") -> None:
        self._ours, self._config = ours, get_current_vllm_config()
        self._config.kernel_config.moe_backend = backend
        packed = ours and isinstance(layer, PlainLayer) and layer.packed
        with (
            override_mode("require" if ours else "off"),
            override_packing(packed),
            set_default_torch_dtype(layer.dtype),
        ):
            with torch.device(layer.device):
                prefix, quant_config = f"model.layers.{index}.mlp.experts", self._config.quant_config
                self.runner = FusedMoEFactory(prefix=prefix, quant_config=quant_config, **_layer_arguments(layer))
            experts = self.runner.routed_experts
            checkpoint.load(experts, layer, packed)
            experts.quant_method.process_weights_after_loading(experts)
        report = describe_layer(self.runner)
        if (report.experts, report.routing, report.packed) != (ours, ours, packed):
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
        storages = (weight.untyped_storage() for weight in experts.parameters())
        return Side(kernels, sum({each.data_ptr(): each.nbytes() for each in storages}.values()), workspace_bytes)


def build_sides(layer: Layer, job: Job) -> dict[str, list[VllmLayer]]:
    """For ours and for stock, enough copies of the layer to keep L2 cold."""
    count = cold_copies(job.shape, job.bytes_per_weight)
    return {
        "ours": [VllmLayer(layer, index, ours=True) for index in range(count)],
        "stock": [VllmLayer(layer, count + index, ours=False, backend=job.stock_backend) for index in range(count)],
    }


def _layer_arguments(layer: Layer) -> dict[str, Any]:
    shape, grouped = layer.shape, layer.shape.num_groups > 1
    return {
        "num_experts": shape.experts,
        "top_k": shape.top_k,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "scoring_func": shape.scoring,
        "renormalize": shape.renormalize,
        "e_score_correction_bias": layer.routing.bias,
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
