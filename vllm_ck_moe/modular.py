"""The expert kernels behind vLLM's modular interface, for ids that arrive ready-made or from other ranks."""

from typing import Any

import torch
import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.utils.math_utils import cdiv

import ck_moe
from vllm_ck_moe.weights import ExpertWeights


def _always(*_: Any) -> bool:
    return True


class ModularExperts(mk.FusedMoEExpertsModular):
    """What the token-major and the batched class share."""

    # vLLM asks these only while it picks a back end; decision.py has answered by then.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(_always)
    _supports_activation = _supports_parallel_config = staticmethod(_always)

    def __init__(
        self, moe_config: FusedMoEConfig, quant_config: FusedMoEQuantConfig, weights: ExpertWeights, **capacity: int
    ) -> None:
        super().__init__(moe_config, quant_config, **capacity)
        self._weights = weights

    @staticmethod
    def dispatch_config(experts: ck_moe.Experts) -> FusedMoEQuantConfig:
        """The form in which tokens travel to their experts. By default they keep their 16 bits."""
        return FusedMoEQuantConfig.make()

    def moe_problem_size(
        self, a1: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, topk_ids: torch.Tensor
    ) -> tuple[int, int, int, int, int]:
        width = self.moe_config.w13_num_shards * self.moe_config.intermediate_size_per_partition
        return len(w1), a1.shape[-2], width, a1.shape[-1], topk_ids.shape[1]

    def _workspaces(self, scratch_bytes: int, output: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        # vLLM lays the output over the first workspace, so the scratch goes in the second.
        return (0,), (cdiv(scratch_bytes, self.moe_config.in_dtype.itemsize),), output


class CKExperts(ModularExperts):
    """Takes [tokens, hidden] with each token's ids and weights."""

    expects_unquantized_inputs = True

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.PaddedStandard

    def router_weight_application(self) -> mk.RouterWeightApplication:
        return mk.RouterWeightApplication.GEMM1

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(
        self, tokens: int, width: int, hidden: int, top_k: int, global_experts: int, *_: Any
    ) -> tuple[tuple[int, ...], ...]:
        problem = self._weights.experts().problem(top_k, global_experts)
        return self._workspaces(ck_moe.workspace_bytes(problem, tokens), (tokens, hidden))

    def apply(
        self,
        *,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
        workspace2: torch.Tensor,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        ck_moe.fused_experts(
            hidden_states,
            self._weights.experts(),
            topk_weights,
            topk_ids,
            expert_map,
            weight_on_input=apply_router_weight_on_input,
            out=output,
            workspace=workspace2,
        )
