"""A checkpoint on disk through vLLM's own configuration and loader, with no engine around it."""

import os
from dataclasses import dataclass
from unittest import mock

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model

import ck_moe
from tests.conftest import HAS_GPU
from tests.plugin.bare_layer import DEVICE, inputs
from tests.plugin.run_engine import KERNELS, preload_model_class
from vllm_ck_moe.settings import override_mode

_OPTIONS = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 2048, "max_num_batched_tokens": 2048}


def engine_config(folder, **options):
    preload_model_class(folder)
    if HAS_GPU:
        options["attention_backend"] = "TRITON_ATTN"
    with mock.patch.dict(os.environ):  # the platform exports settings for its workers
        config = EngineArgs(model=str(folder), **_OPTIONS | options).create_engine_config()
    config.compilation_config.fast_moe_cold_start = False
    return config


def load_model(config, mode):
    # vLLM's loader collects garbage twice, which takes far longer than loading a tiny model.
    with override_mode(mode), set_current_vllm_config(config), mock.patch("gc.collect"):
        return get_model(vllm_config=config)


def every_expert(hidden, experts, dtype=torch.bfloat16):
    """Inputs on which each token prefers another expert."""
    x, logits = inputs(experts, hidden, experts, dtype)
    return x, logits / 4 + 2 * torch.eye(experts, device=DEVICE)


@dataclass
class LoadedModel:
    config: VllmConfig
    model: torch.nn.Module

    @classmethod
    def of(cls, config, mode="require"):
        loaded = cls(config, load_model(config, mode))
        loaded.runner.gate = None  # the tests bring their own logits
        loaded.layer.quant_method.warms_up = False
        return loaded

    @property
    def runner(self):
        return self.model.model.layers[0].mlp.experts

    @property
    def layer(self):
        return self.runner.routed_experts

    def inputs(self):
        config = self.config.model_config
        return every_expert(config.get_hidden_size(), self.layer.moe_config.num_logical_experts, config.dtype)

    def __call__(self, x, logits, **context):
        with set_current_vllm_config(self.config), set_forward_context(None, self.config, num_tokens=len(x), **context):
            return self.runner(x.clone(), logits)

    def traced(self, x, logits, **context):
        """The output, and the names of the ck_moe functions that made it."""
        spies = {name: mock.Mock(wraps=getattr(ck_moe, name)) for name in KERNELS}
        with mock.patch.multiple(ck_moe, **spies):
            return self(x, logits, **context), [name for name, spy in spies.items() if spy.called]
