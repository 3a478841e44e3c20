"""vLLM's batched experts, called as its modular kernel does between dispatch and combine."""

import os

import torch
from vllm.model_executor.layers.fused_moe import config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts import fused_batched_moe
from vllm.model_executor.layers.fused_moe.experts.batched_deep_gemm_moe import BatchedDeepGemmExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import ExpertTokensMetadata

from ck_moe.layout import round_up
from vllm_ck_moe.bench.ops.shapes import Batched
from vllm_ck_moe.bench.workload import Layer, PlainLayer

# Outside a graph vLLM quantizes one expert at a time, with a host sync for each. Warm up the path that is timed.
fused_batched_moe._is_capturing_or_compiling = lambda: True

_TOP_K = 8  # that of all the models whose sizes are used; vLLM's choice of tiles may depend on it
_EXPECTED_ROWS_STEP = 16


class StockExperts:
    """With a copy of `layer`'s weights."""

    def __init__(self, layer: Layer, batch: Batched) -> None:
        shape, self._dtype, self._use_tma = layer.shape, layer.dtype, batch.best_peer
        if isinstance(layer, PlainLayer):
            self._w13, self._w2 = layer.w13.clone(), layer.w2.clone()
            quantization = config.FUSED_MOE_UNQUANTIZED_CONFIG
        else:
            self._w13, self._w2 = layer.w13.values.clone(), layer.w2.values.clone()
            scales = layer.w13.scales.clone(), layer.w2.scales.clone()
            quantization = config.fp8_w8a8_moe_quant_config(*scales, block_shape=list(layer.quantization.block))
        moe = config.FusedMoEConfig(
            num_experts=shape.experts,
            experts_per_token=_TOP_K,
            hidden_dim=shape.hidden,
            intermediate_size=shape.intermediate,
            num_local_experts=shape.experts,
            num_logical_experts=shape.experts,
            activation=MoEActivation.SILU,
            device=layer.device,
            routing_method=config.RoutingMethodType.Renormalize,
            moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=layer.dtype,
        )
        if batch.best_peer and batch.dtype == "fp8":
            self._experts = BatchedDeepGemmExperts(moe, quantization, batch.capacity, num_dispatchers=1)
            # A server works this out from all ranks' token counts. Without them vLLM would tune for a full buffer.
            self._experts.estimate_expected_m = lambda **_: round_up(batch.rows.expected, _EXPECTED_ROWS_STEP)
        else:
            self._experts = fused_batched_moe.BatchedTritonExperts(moe, quantization, batch.capacity, num_dispatchers=1)
        self._ids = torch.zeros(1, _TOP_K, dtype=torch.int32, device=layer.device)  # Only its shape is read.

    def __call__(self, x: torch.Tensor, x_scales: torch.Tensor | None, counts: torch.Tensor) -> torch.Tensor:
        os.environ["VLLM_TRITON_USE_TD"] = str(int(self._use_tma))  # vLLM reads it at each launch.
        live = ExpertTokensMetadata(expert_num_tokens=counts, expert_num_tokens_cpu=None)
        experts, *sizes = self._experts.moe_problem_size(x, self._w13, self._w2, self._ids)
        shapes = self._experts.workspace_shapes(*sizes, experts, experts, live, MoEActivation.SILU)
        workspace13, workspace2, output = (x.new_empty(shape, dtype=self._dtype) for shape in shapes)
        self._experts.apply(
            output=output,
            hidden_states=x,
            w1=self._w13,
            w2=self._w2,
            topk_weights=None,
            topk_ids=self._ids,
            activation=MoEActivation.SILU,
            global_num_experts=experts,
            expert_map=None,
            a1q_scale=x_scales,
            a2_scale=None,
            workspace13=workspace13,
            workspace2=workspace2,
            expert_tokens_meta=live,
            apply_router_weight_on_input=False,
        )
        return output
