"""Reads the facts that the decision needs from vLLM's configuration."""

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.platforms import current_platform

import ck_moe
from vllm_ck_moe.activations import ActivationSpec
from vllm_ck_moe.decision import LayerFacts


def activation_spec(layer: RoutedExperts) -> ActivationSpec:
    moe = layer.moe_config
    clamp = moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    return ActivationSpec(moe.activation.value, *clamp, moe.activation_situ_beta, moe.activation_situ_linear_beta)


def layer_facts(layer: RoutedExperts, scheme: ck_moe.Scheme | None, scheme_fault: str | None) -> LayerFacts:
    config, moe = get_current_vllm_config(), layer.moe_config
    parallel, offload = moe.moe_parallel_config, config.offload_config
    moves_tokens = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    quantization = layer.quant_config.get_name() if layer.quant_config else "none"
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    return LayerFacts(
        experts=moe.num_experts,
        top_k=moe.experts_per_token,
        activation=activation_spec(layer),
        dtype=str(moe.in_dtype).removeprefix("torch."),
        weight_dtype=str(layer.params_dtype).removeprefix("torch."),
        # A quantized checkpoint may leave some layers in 16 bits.
        quantization=quantization if scheme or scheme_fault else None,
        scheme=scheme,
        scheme_fault=scheme_fault,
        hidden=moe.hidden_dim,
        intermediate=moe.intermediate_size_per_partition,
        architecture=config.model_config.architecture if config.model_config else "",
        fused_shared_experts=layer.expert_map_manager.num_fused_shared_experts,
        arch=device_arch(),
        moe_backend=moe.moe_backend,
        all2all_backend=parallel.all2all_backend if moves_tokens else None,
        expanded_dispatch=parallel.use_deepep_v2_kernels and config.kernel_config.deepep_v2_do_expand,
        load_format=config.load_config.load_format,
        lora=moe.is_lora_enabled,
        batch_invariant=envs.VLLM_BATCH_INVARIANT,
        monokernel=config.kernel_config.monokernel,
        decode_backend=extra.get("decode_backend", "auto"),
        fixed_input_format=scheme is not None and (envs.VLLM_STRICT_QUANT_SCHEME or _overrides_activations(layer)),
        offloaded=offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0,
        elastic=config.parallel_config.enable_elastic_ep,
    )


def _overrides_activations(layer: RoutedExperts) -> bool:
    config = layer.quant_config
    online = config if isinstance(config, OnlineQuantizationConfig) else config.online_quantization_config
    return online is not None and online.get_activation_override(type(layer), layer.layer_name) is not None


def device_arch() -> str:
    if current_platform.is_cuda():
        return f"sm{current_platform.get_device_capability().to_int()}"
    return current_platform.device_name
