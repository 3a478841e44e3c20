"""The two layer classes that stand in for vLLM's. For a layer that is handed back, both defer to vLLM's code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

import ck_moe
from vllm_ck_moe import gates, routers
from vllm_ck_moe.decision import packing_refusal, refusal
from vllm_ck_moe.facts import layer_facts
from vllm_ck_moe.formats import Format, format_of
from vllm_ck_moe.formats.twelve_bit import TwelveBit
from vllm_ck_moe.method import CKMethod
from vllm_ck_moe.settings import current_mode, wants_packing


def required_error(layer_name: str, reason: str) -> RuntimeError:
    return RuntimeError(f"VLLM_CK_MOE=require, but {layer_name} cannot run on ck-moe's kernels: {reason}")


def _try_out(build_stock: Callable[[], FusedMoEMethodBase]) -> tuple[Any, Format | None, str | None]:
    """vLLM's method with no back end, and its adapter or why there is none. Only the method tells a layer's format."""
    try:
        with skip_checkpoint_backend_selection():
            method = build_stock()
    except Exception as error:  # Built again with a back end, it either works or raises what stock does.
        return None, None, f"building vLLM's method with no back end raised {error!r}"
    try:
        return method, format_of(method), None
    except ValueError as error:
        return method, None, str(error)


class CKRoutedExperts(RoutedExperts):
    """Decides, as the layer is built, who computes it."""

    refusal: str | None = None
    packing_refusal: str | None = None  # None too where 12 bits were not asked for

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().__init__(*args, **kwargs)
        except Exception as error:
            if self.refusal and current_mode() == "auto":  # The summary will never be reached.
                error.add_note(f"ck-moe had left this layer to vLLM: {self.refusal}")
            raise

    def _get_quant_method(
        self, prefix: str, quant_config: QuantizationConfig | None, moe_config: FusedMoEConfig
    ) -> FusedMoEMethodBase:
        build_stock = functools.partial(super()._get_quant_method, prefix, quant_config, moe_config)
        mode, untouched = current_mode(), vars(moe_config).copy()
        method, format, fault = (None, None, None) if mode == "off" else _try_out(build_stock)
        facts, packs = layer_facts(self, format.scheme if format else None, fault), wants_packing()
        self.refusal = refusal(facts, mode)
        self.packing_refusal = packing_refusal(facts, mode) if packs else None
        if self.refusal is None and format is not None:
            return CKMethod.take_over(method, self, TwelveBit(method) if packs and not self.packing_refusal else format)
        if mode == "require":
            raise required_error(prefix, str(self.refusal))
        vars(moe_config).update(untouched)
        return build_stock()

    def weight_loader(
        self,
        param: torch.nn.Parameter,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        method, load = self.quant_method, super().weight_loader
        rest = weight_name, shard_id, expert_id, return_success
        if not isinstance(method, CKMethod):
            return load(param, loaded_weight, *rest)
        if (is_local := method.intake.load(param, loaded_weight, shard_id, expert_id)) is not None:
            return is_local if return_success else None
        weights = method.weights
        loaded_weight = weights.format.before_loading(param, loaded_weight, shard_id)
        if weights.is_shuffled:  # Trainers push plain weights into a running model, with no processing afterwards.
            # gpt-oss names no expert when it loads all of this rank's at once.
            local = None if expert_id is None else self._map_global_expert_id_to_local_expert_id(expert_id)
            if local != -1:
                with weights.as_plain(param, None if loaded_weight.ndim == 3 else local) as plain:
                    return load(plain, loaded_weight, *rest)
        return load(param, loaded_weight, *rest)

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]


class CKRunner(MoERunner):
    """Sends the logits straight to the kernels when nothing has to see the ids on the way."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self._quant_method, CKMethod):
            routers.take_over_top_k(self.router, self.moe_config.num_logical_experts)
            gates.take_over(self.gate, self._quant_method)

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        # LoRA accepts only instances of the registered runner, which would shut out models with their own.
        return True if cls is CKRunner and MoERunner in other.__mro__ else NotImplemented

    def fused_routing(self) -> ck_moe.Routing | None:
        """The routing, if it can run in the same call as the experts."""
        method = self._quant_method
        if not (isinstance(method, CKMethod) and method.tokens_stay_local):
            return None
        routing = routers.routing_of(self.router, self.moe_config.num_experts)
        return None if routing is None or routers.ids_are_needed(self.router) else routing

    def _apply_quant_method(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        shared_experts_input: torch.Tensor | None,
        input_ids: torch.Tensor | None = None,
        shared_experts_overlapping: bool = False,
        hidden_states_scale: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor | None, torch.Tensor]:
        routing = self.fused_routing()
        if routing is None or router_logits.shape[-1] != self.moe_config.num_experts:
            rest = input_ids, shared_experts_overlapping, hidden_states_scale
            return super()._apply_quant_method(hidden_states, router_logits, shared_experts_input, *rest)

        self._maybe_apply_shared_experts(shared_experts_input, SharedExpertsOrder.NO_OVERLAP)
        routed = self._quant_method.route_and_apply(self.routed_experts, hidden_states, router_logits, routing)
        if self._shared_experts is None:
            return None, routed
        if shared_experts_overlapping:
            self._shared_experts.wait()
        return self._shared_experts.output, routed
