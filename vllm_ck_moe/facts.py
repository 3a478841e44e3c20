"""Reads the facts that the decision needs from vLLM's configuration."""

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.platforms import current_platform

from vllm_ck_moe.activations import ActivationSpec
from vllm_ck_moe.decision import LayerFacts


def activation_spec(layer: RoutedExperts) -> ActivationSpec:
    moe = layer.moe_config
    clamp = moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    return ActivationSpec(moe.activation.value, *clamp, moe.activation_situ_beta, moe.activation_situ_linear_beta)


def layer_facts(layer: RoutedExperts, quantization: str | None) -> LayerFacts:
    config, moe = get_current_vllm_config(), layer.moe_config
    parallel, offload = moe.moe_parallel_config, config.offload_config
    moves_tokens = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    return LayerFacts(
        experts=moe.num_experts,
        top_k=moe.experts_per_token,
        activation=activation_spec(layer),
        dtype=str(moe.in_dtype).removeprefix("torch."),
        weight_dtype=str(layer.params_dtype).removeprefix("torch."),
        quantization=quantization,
        architecture=config.model_config.architecture if config.model_config else "",
        fused_shared_experts=layer.expert_map_manager.num_fused_shared_experts,
        arch=_device_arch(),
        moe_backend=moe.moe_backend,
        all2all_backend=parallel.all2all_backend if moves_tokens else None,
        load_format=config.load_config.load_format,
        lora=moe.is_lora_enabled,
        batch_invariant=envs.VLLM_BATCH_INVARIANT,
        monokernel=config.kernel_config.monokernel,
        offloaded=offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0,
        elastic=config.parallel_config.enable_elastic_ep,
    )


def _device_arch() -> str:
    if current_platform.is_cuda():
        return f"sm{current_platform.get_device_capability().to_int()}"
    return current_platform.device_name
