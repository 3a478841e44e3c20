"""vLLM's unquantized method with our shuffle and kernels. Creating and loading the weights stays vLLM's job."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.utils.math_utils import round_up
from vllm.v1.worker.workspace import current_workspace_manager, is_workspace_manager_initialized

import ck_moe
from vllm_ck_moe.facts import activation_spec
from vllm_ck_moe.modular import CKExperts
from vllm_ck_moe.warmup import warm_up
from vllm_ck_moe.weights import ExpertWeights


class CKMethod(UnquantizedFusedMoEMethod):
    moe_kernel: Any

    def __init__(self, layer: RoutedExperts) -> None:
        with skip_checkpoint_backend_selection():
            super().__init__(layer.moe_config)
        self.unquantized_backend, self.experts_cls = UnquantizedMoeBackend.OOT, CKExperts
        self.weights = ExpertWeights(layer, activation_spec(layer))
        # Set once an engine has loaded the model. A bare layer compiles only what it is called with.
        self.warms_up = False

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        return FusedMoEQuantConfig.make()

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self.weights.shuffle()
        if self.moe_kernel is None:
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            tables, extra = layer._expert_routing_tables(), {"weights": self.weights}
            self.moe_kernel = make_moe_kernel(self.moe_quant_config, self.moe, CKExperts, tables, experts_kwargs=extra)

    @property
    def tokens_stay_local(self) -> bool:
        return (
            self.moe_kernel is not None and type(self.moe_kernel.prepare_finalize) is MoEPrepareAndFinalizeNoDPEPModular
        )

    def problem(self) -> ck_moe.Problem:
        return self.weights.experts().problem(self.moe.experts_per_token, self.moe.num_experts)

    def route_and_apply(
        self, layer: RoutedExperts, x: torch.Tensor, logits: torch.Tensor, routing: ck_moe.Routing
    ) -> torch.Tensor:
        """Logits to output, with no launch but ck_moe's own."""
        experts = self.weights.experts()
        problem = experts.problem(routing.top_k, self.moe.num_experts)

        def run(x: torch.Tensor, logits: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
            options = _options(layer, problem, len(x))
            return ck_moe.fused_moe(x, experts, logits, routing, layer.expert_map, padding=padding, **options)

        rows = x, logits, get_moe_padding_mask(len(x))
        if self.warms_up:
            bias_dtype = None if routing.bias is None else routing.bias.dtype
            self._warm_up(layer, run, rows, experts, problem, (routing.check(logits.shape[1]), bias_dtype))
        return run(*rows)

    def apply(
        self, layer: RoutedExperts, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared: Any
    ) -> torch.Tensor:
        experts = self.weights.experts()
        if self.warms_up:
            problem = experts.problem(topk_ids.shape[1], self.moe.num_experts)

            # vLLM's dispatch is left out: the other ranks would have to join in.
            def run(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
                options = _options(layer, problem, len(x))
                return ck_moe.fused_experts(x, experts, weights, ids, layer.expert_map, **options)

            self._warm_up(layer, run, (x, topk_weights, topk_ids), experts, problem, None)
        return self.forward_native(layer, x, topk_weights, topk_ids, **shared)

    def _warm_up(
        self,
        layer: RoutedExperts,
        run: Callable[..., torch.Tensor],
        rows: tuple[torch.Tensor | None, ...],
        experts: ck_moe.Experts,
        problem: ck_moe.Problem,
        routing: Hashable,
    ) -> None:
        moe = self.moe
        gathered_tokens = round_up(moe.max_num_tokens, moe.sp_size) * moe.dp_size * moe.pcp_size
        flags = moe.has_bias, layer.apply_router_weight_on_input, layer.expert_map is None
        warm_up(run, rows, problem, gathered_tokens, (experts.activation, routing, *flags))


def _options(layer: RoutedExperts, problem: ck_moe.Problem, tokens: int) -> dict[str, Any]:
    workspace = None
    if tokens and is_workspace_manager_initialized():  # vLLM's CPU worker has no manager
        size = ck_moe.workspace_bytes(problem, tokens)
        (workspace,) = current_workspace_manager().get_simultaneous(((size,), torch.uint8))
    return {"weight_on_input": layer.apply_router_weight_on_input, "workspace": workspace}
