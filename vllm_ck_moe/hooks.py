"""Puts our layer classes in vLLM's registry, and reviews each model once it has loaded."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts
from vllm.model_executor.models.transformers.moe import TransformersRoutedExperts

from vllm_ck_moe import loading
from vllm_ck_moe.layers import CKRoutedExperts, CKRunner, required_error
from vllm_ck_moe.method import CKMethod
from vllm_ck_moe.packed_model import adapt_load_weights
from vllm_ck_moe.report import describe_model, summary
from vllm_ck_moe.settings import LOGGER, current_mode

logger = init_logger(LOGGER)


class CKGptOssRoutedExperts(CKRoutedExperts, GptOssRoutedExperts):
    pass


class CKTransformersRoutedExperts(CKRoutedExperts, TransformersRoutedExperts):
    pass


# vLLM's registry goes by exact class name, so each model's subclass needs an entry of its own.
STAND_INS = {
    MoERunner: CKRunner,
    RoutedExperts: CKRoutedExperts,
    GptOssRoutedExperts: CKGptOssRoutedExperts,
    TransformersRoutedExperts: CKTransformersRoutedExperts,
}

_reviewed: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


@functools.cache
def install() -> None:
    loading.install()
    for stock in STAND_INS:
        if other := op_registry_oot.get(stock.__name__):
            reason = f"another plugin has replaced {stock.__name__} with {other.__module__}.{other.__name__}"
            if current_mode() == "require":
                raise required_error("this model", reason)
            logger.warning("ck-moe stays off: %s", reason)
            return
    for stock, ours in STAND_INS.items():
        PluggableLayer.register_oot(ours, name=stock.__name__)
    # vLLM has no hook that sees a whole model.
    loading.wrap_loaders("create_model", _ready_to_pack)
    loading.wrap_loaders("load_model", _with_review)


def _ready_to_pack(create_model: Callable[..., torch.nn.Module]) -> Callable[..., torch.nn.Module]:
    def create_and_adapt(*args: Any, **kwargs: Any) -> torch.nn.Module:
        model = create_model(*args, **kwargs)
        adapt_load_weights(model)
        return model

    return create_and_adapt


def _with_review(load_model: Callable[..., torch.nn.Module]) -> Callable[..., torch.nn.Module]:
    def load_and_review(
        self: BaseModelLoader, vllm_config: VllmConfig, model_config: ModelConfig, *args: Any, **kwargs: Any
    ) -> torch.nn.Module:
        model = load_model(self, vllm_config, model_config, *args, **kwargs)
        if model not in _reviewed:  # one loader may call another
            _reviewed.add(model)
            review(model, expects_moe=must_hold_moe_layers(vllm_config, model_config))
        return model

    return load_and_review


def must_hold_moe_layers(vllm_config: VllmConfig, model_config: ModelConfig) -> bool:
    """A pipeline stage, a draft model or a lone encoder may hold none of an MoE model's MoE layers."""
    encoder_only = model_config.multimodal_config is not None and model_config.multimodal_config.mm_encoder_only
    partial = vllm_config.parallel_config.pipeline_parallel_size > 1 or model_config.runner_type == "draft"
    return model_config.is_moe and not (partial or encoder_only)


def review(model: torch.nn.Module, expects_moe: bool = False) -> None:
    """Enforce `require`, log the summary, and have our layers warm up on their first call."""
    reports = describe_model(model)
    left = {name: report.detail for name, report in reports.items() if not report.experts}
    if expects_moe and not reports:
        left[type(model).__name__] = "the model does not use vLLM's MoE layer"
    if left and current_mode() == "require":
        raise required_error(*next(iter(left.items())))
    if reports:
        logger.info_once("%s", summary(reports))
    elif left:
        logger.info_once("ck-moe runs no MoE layers: %s does not use vLLM's MoE layer", type(model).__name__)
    for module in model.modules():
        if isinstance(method := getattr(module, "quant_method", None), CKMethod):
            method.warms_up = True
