"""Our shuffle and kernels, mixed in front of one of vLLM's methods, which still creates and loads the weights."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_roundup_layer_hidden_size
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.utils import replace_parameter
from vllm.v1.worker.workspace import current_workspace_manager, is_workspace_manager_initialized

import ck_moe
from vllm_ck_moe.batched import CKBatchedExperts
from vllm_ck_moe.facts import activation_spec
from vllm_ck_moe.formats import Format
from vllm_ck_moe.formats.twelve_bit import TwelveBit
from vllm_ck_moe.intake import Intake, Packer, Untiler
from vllm_ck_moe.modular import CKExperts, ModularExperts
from vllm_ck_moe.warmup import most_tokens, warm_up
from vllm_ck_moe.weights import ExpertWeights


class CKMethod(FusedMoEMethodBase):
    supports_eplb = True
    is_monolithic = accepts_quantized_input = has_unpadded_output = False
    # A runner would pad the hidden states before its gate reads them, which fails. So they are padded here.
    skip_forward_padding = True
    # Set once an engine has loaded the model. A bare layer compiles only what it is called with.
    warms_up = False
    weights: ExpertWeights
    intake: Intake
    experts_cls: type[ModularExperts]
    moe_kernel: Any

    @staticmethod
    def take_over(stock: FusedMoEMethodBase, layer: RoutedExperts, format: Format) -> "CKMethod":
        """Our subclass of a fresh method's class, with that method's state."""
        method: CKMethod = object.__new__(_mixed_into(stock.__class__))
        method.__dict__.update(vars(stock))
        method.experts_cls = CKBatchedExperts if method.is_batched else CKExperts
        method.weights = ExpertWeights(layer, format, activation_spec(layer))
        method.intake = (Packer if isinstance(format, TwelveBit) else Untiler)(layer, method.weights)
        return method

    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        self.weights.format.create_weights(layer, functools.partial(super().create_weights, layer, *args, **kwargs))

    def maybe_roundup_sizes(
        self,
        hidden_size: int,
        intermediate_size_per_partition: int,
        act_dtype: torch.dtype,
        moe_parallel_config: FusedMoEParallelConfig,
    ) -> tuple[int, int]:
        hidden, intermediate = self.weights.format.padded_sizes(hidden_size, intermediate_size_per_partition)
        return maybe_roundup_layer_hidden_size(hidden, act_dtype, moe_parallel_config), intermediate

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        """Only vLLM's dispatch reads this, so it says nothing of the weights."""
        return self.experts_cls.dispatch_config(self.weights.experts())

    def _setup_kernel(
        self,
        layer: RoutedExperts,
        w13: torch.Tensor,
        w2: torch.Tensor,
        w13_scale: torch.Tensor,
        w2_scale: torch.Tensor,
        **_: Any,
    ) -> None:
        """Where vLLM's online quantization delivers its result."""
        for matrix, values, scales in (("w13", w13, w13_scale), ("w2", w2, w2_scale)):
            replace_parameter(layer, f"{matrix}_weight", values)
            replace_parameter(layer, f"{matrix}_{self.weights.format.scales}", scales)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if self.uses_meta_device and not self.weights.is_shuffled:
            self._zero_padding(layer)  # or what it holds could set a scale
            super().process_weights_after_loading(layer)
        self.intake.finish()
        self.weights.shuffle()
        if self.moe_kernel is None:
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            self.moe_kernel = make_moe_kernel(
                self.moe_quant_config,
                self.moe,
                self.experts_cls,
                layer._expert_routing_tables(),
                prepare_finalize_kwargs={"input_dtype": self.moe.in_dtype},
                experts_kwargs={"weights": self.weights},
            )

    @property
    def is_batched(self) -> bool:
        return self.moe.use_batched_activation_format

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

        rows = _widened(x, layer), logits, get_moe_padding_mask(len(x))
        if self.warms_up:
            bias_dtype = None if routing.bias is None else routing.bias.dtype
            self._warm_up(layer, run, rows, experts, problem, (routing.check(logits.shape[1]), bias_dtype))
        return _narrowed(run(*rows), x)

    def apply(
        self, layer: RoutedExperts, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared: Any
    ) -> torch.Tensor:
        experts, wide, routes = self.weights.experts(), _widened(x, layer), (topk_weights, topk_ids)
        if self.is_batched:
            self.moe_kernel.fused_experts.warms_up = self.warms_up
        elif self.warms_up:
            # Before the dispatch, which may bring this rank nothing, and without it: the others would have to join in.
            problem = experts.problem(topk_ids.shape[1], self.moe.num_experts)
            run = functools.partial(self._run_as_dispatched, layer, experts)
            self._warm_up(layer, run, (wide, *routes), experts, problem, None)
        return _narrowed(self.moe_kernel.apply(wide, experts.w13, experts.w2, *routes, **_facts_of(layer), **shared), x)

    def _run_as_dispatched(
        self, layer: RoutedExperts, experts: ck_moe.Experts, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        """vLLM's step between dispatch and combine, so that its workspace also gets room for the largest output."""
        operands = x.dtype, x, None, experts.w13, experts.w2, weights, ids
        rest = {"local_num_experts": len(experts.w13), "expert_tokens_meta": None}
        return self.moe_kernel.impl._fused_experts(*operands, **_facts_of(layer), **rest)

    def _warm_up(
        self,
        layer: RoutedExperts,
        run: Callable[..., torch.Tensor],
        rows: tuple[torch.Tensor | None, ...],
        experts: ck_moe.Experts,
        problem: ck_moe.Problem,
        routing: Hashable,
    ) -> None:
        variant = routing, layer.apply_router_weight_on_input, layer.expert_map is None
        warm_up(run, rows, experts, problem, most_tokens(self.moe), variant)


@functools.cache
def _mixed_into(stock: type) -> type:
    # vLLM's loaders branch on the name of the method's class.
    return type(stock.__name__, (CKMethod, stock), {"__module__": __name__})


def _widened(x: torch.Tensor, layer: RoutedExperts) -> torch.Tensor:
    missing = layer.hidden_size - x.shape[1]
    return torch.nn.functional.pad(x, (0, missing)) if missing else x


def _narrowed(output: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return output if output.shape == x.shape else output[:, : x.shape[1]].contiguous()


def _facts_of(layer: RoutedExperts) -> dict[str, Any]:
    names = "activation", "global_num_experts", "expert_map", "apply_router_weight_on_input"
    return {name: getattr(layer, name) for name in names}


def _options(layer: RoutedExperts, problem: ck_moe.Problem, tokens: int) -> dict[str, Any]:
    workspace = None
    if tokens and is_workspace_manager_initialized():  # vLLM's CPU worker has no manager
        size = ck_moe.workspace_bytes(problem, tokens)
        (workspace,) = current_workspace_manager().get_simultaneous(((size,), torch.uint8))
    return {"weight_on_input": layer.apply_router_weight_on_input, "workspace": workspace}
