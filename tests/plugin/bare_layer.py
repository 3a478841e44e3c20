"""One MoE layer from vLLM's own factory, outside any engine, beside the plain weights that it was given."""

import dataclasses
import itertools
from types import SimpleNamespace

import torch
from vllm import distributed
from vllm.config import VllmConfig, get_current_vllm_config, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import layer as factory
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config

from ck_moe import Activation, Routing, reference
from no_gpu.balancing import map_ids_to_replicas
from no_gpu.platform import build_cuda_routers
from tests.conftest import HAS_GPU
from vllm_ck_moe.hooks import install
from vllm_ck_moe.settings import override_mode

DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 8, 2, 64, 32

_names = (f"model.layers.{index}.mlp.experts" for index in itertools.count())


def install_plugin():
    install()
    if not HAS_GPU:
        from no_gpu.quantization import admit_awq  # the module defines ops that a GPU has already

        build_cuda_routers()
        admit_awq()
        map_ids_to_replicas()


def join_as_only_rank(folder):
    install_plugin()
    if not distributed.model_parallel_is_initialized():
        with set_current_vllm_config(VllmConfig()):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.ensure_model_parallel_initialized(1, 1)


def seeded(seed, *shape, std=1.0, dtype=torch.bfloat16):
    return (std * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(DEVICE, dtype)


def inputs(tokens, hidden=HIDDEN, experts=EXPERTS, dtype=torch.bfloat16, std=1.0):
    """Hidden states, and logits in float32, which leaves no ties."""
    return seeded(100, tokens, hidden, std=std, dtype=dtype), seeded(101, tokens, experts, dtype=torch.float32)


def build(mode="require", experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, intermediate=INTERMEDIATE, **options):
    """A runner whose weights are not loaded yet."""
    options.setdefault("params_dtype", torch.bfloat16)
    if options.get("activation", "").endswith("_no_mul"):
        options["ckpt_names"] = "up_proj", "down_proj", None
    with override_mode(mode), DEVICE:
        runner = FusedMoEFactory(experts, top_k, hidden, intermediate, prefix=next(_names), **options)
    for name, param in runner.routed_experts.named_parameters():
        if name.endswith("_scales"):  # GPTQ and AWQ leave stray bits there, which may be out of range.
            param.data.zero_()
    return runner


def as_rank(monkeypatch, **parallel):
    """Layers built from here on take one rank's share. They have no peers, so their output is that rank's term."""
    config = dataclasses.replace(FusedMoEParallelConfig.make_no_parallel(), **parallel)
    monkeypatch.setattr(factory, "make_parallel_config", lambda **_: config)


def use_the_workspace(monkeypatch):
    """On a CPU, vLLM's modular kernel would go round it."""
    on_a_gpu = SimpleNamespace(is_cpu=lambda: False, is_rocm=lambda: False, is_cuda=lambda: True)
    monkeypatch.setattr(modular_kernel, "current_platform", on_a_gpu)


def random_weights(runner, seed=0):
    """Values for each expert parameter of a runner that has not been processed yet."""
    params = {name: p for name, p in runner.routed_experts.named_parameters() if name.startswith(("w13", "w2"))}
    return {
        name: seeded(10 * seed + index, *p.shape, std=p.shape[-1] ** -0.5 if p.ndim == 3 else 0.5, dtype=p.dtype)
        for index, (name, p) in enumerate(params.items())
    }


def load_matrices(runner, plain, experts=range(EXPERTS)):
    """One at a time, through the parameters' own loaders."""
    layer = runner.routed_experts
    for name, stack in plain.items():
        shards = ("w2",) if name.startswith("w2") else ("w1", "w3")[: layer.moe_config.w13_num_shards]
        for expert in experts:
            for shard, part in zip(shards, stack[expert].chunk(len(shards)), strict=True):
                param = getattr(layer, name)
                param.weight_loader(param, part, name, shard, expert)


def process(runner):
    runner.routed_experts.quant_method.process_weights_after_loading(runner.routed_experts)


def call(runner, x, logits, padding=None):
    with set_forward_context(None, get_current_vllm_config(), num_tokens=len(x), is_padding=padding):
        return runner(x, logits)


@dataclasses.dataclass
class LoadedLayer:
    runner: torch.nn.Module
    plain: dict[str, torch.Tensor]

    @classmethod
    def of(cls, runner, plain=None):
        plain = plain or random_weights(runner)
        for name, tensor in plain.items():
            getattr(runner.routed_experts, name).data.copy_(tensor)
        process(runner)
        return cls(runner, plain)

    def __call__(self, x, logits, padding=None):
        return call(self.runner, x, logits, padding)

    def expected(self, x, logits, routes=None, activation=None, interleaved=False, **options):
        """In float64. The defaults are those of `build`."""
        w13, w13_bias = self.plain["w13_weight"], self.plain.get("w13_bias")
        if interleaved:
            w13, w13_bias = (torch.cat([rows[:, 0::2], rows[:, 1::2]], dim=1) for rows in (w13, w13_bias))
        weights, ids = routes or reference.route(logits, Routing(TOP_K))
        options |= {"w13_bias": w13_bias, "w2_bias": self.plain.get("w2_bias")}
        w2, activation = self.plain["w2_weight"], activation or Activation()
        return reference.fused_experts(x, w13, w2, activation, weights, ids, **options)


def assert_as_promised(actual, expected):
    error = reference.relative_error(actual, expected)
    assert error.within(reference.PROMISED_ERROR), error


def router_options(case, experts=EXPERTS):
    """A case from cases.ROUTERS as arguments for vLLM."""
    options = dict(case)
    if options.pop("biased", False):
        options["e_score_correction_bias"] = seeded(50, experts, std=0.2, dtype=torch.float32)
    return options


def quant_config(settings):
    """What vLLM makes of a checkpoint's quantization_config."""
    return get_quantization_config(settings["quant_method"]).from_config(dict(settings))
