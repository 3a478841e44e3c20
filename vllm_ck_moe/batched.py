"""The expert kernels for vLLM's low-latency all-to-all back ends, which deliver each expert's rows together."""

from typing import Any

import torch
import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceDelegate
from vllm.utils.math_utils import cdiv

import ck_moe
from vllm_ck_moe.modular import ModularExperts
from vllm_ck_moe.warmup import warm_up_batched

_FP8_GROUP = 128  # the columns that share a scale in the libraries' own fp8 dispatch


class CKBatchedExperts(ModularExperts):
    """Takes [experts, rows, hidden] with a count for each expert. The back end applies the routing weights."""

    warms_up = False

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.BatchedExperts

    @staticmethod
    def dispatch_config(experts: ck_moe.Experts) -> FusedMoEQuantConfig:
        """The libraries quantize as they send, but only in groups of 128, so scales for whole tokens become those too.

        Asked for any other form, vLLM would send 16 bits and then quantize the whole buffer, dead rows too.
        """
        fine_enough = experts.scheme is not None and experts.scheme.w13_block[1] in (None, _FP8_GROUP)
        if fine_enough and experts.hidden % _FP8_GROUP == 0 and ck_moe.takes_fp8_inputs(experts.problem(1)):
            return FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[_FP8_GROUP, _FP8_GROUP])
        return FusedMoEQuantConfig.make()

    def supports_packed_ue8m0_act_scales(self) -> bool:
        """Declining keeps the scales in float32, and not rounded to powers of two."""
        return False

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, rows: int, width: int, hidden: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        problem = self._weights.experts().problem(1)
        return self._workspaces(ck_moe.batched_workspace_bytes(problem, rows), (problem.experts, rows, hidden))

    def apply(
        self,
        *,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_ids: torch.Tensor,
        a1q_scale: torch.Tensor | None,
        workspace2: torch.Tensor,
        expert_tokens_meta: mk.ExpertTokensMetadata,
        **_: Any,
    ) -> None:
        experts, rows = self._weights.experts(), hidden_states.shape[1]
        # vLLM's own batching has room for the counts of every rank's experts, and puts this rank's first.
        counts = expert_tokens_meta.expert_num_tokens[: len(hidden_states)]

        def run(expected_rows: int) -> None:
            buffers: dict[str, Any] = {"x_scales": a1q_scale, "out": output, "workspace": workspace2}
            ck_moe.batched_experts(hidden_states, experts, counts, expected_rows=expected_rows, **buffers)

        if self.warms_up:  # After the dispatch, as only the library knows how it lays out its scales.
            warm_up_batched(run, experts, rows, hidden_states.dtype)
        run(self._rows_if_even(*topk_ids.shape))

    def _rows_if_even(self, own_tokens: int, top_k: int) -> int:
        """vLLM's estimate of an expert's rows, from token counts that the host knows."""
        moe = self.moe_config
        ranks = get_forward_context().dp_metadata if is_forward_context_available() else None
        if ranks is None:
            tokens = own_tokens * moe.ep_size
        else:  # Without sequence parallelism, each tensor-parallel rank sends its own copy of a token.
            tokens = int(ranks.num_tokens_across_dp_cpu.sum()) * moe.ep_size // (moe.dp_size * moe.sp_size)
        return max(1, cdiv(tokens * top_k, moe.num_experts))
