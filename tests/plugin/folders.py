"""Tiny checkpoints in each layout, their converted copies, and what vLLM's loader makes of them."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.utils import kernel_parameters
from vllm.utils.torch_utils import set_default_torch_dtype

from ck_moe_weights import convert
from tests.plugin.bare_layer import DEVICE
from tests.plugin.loaded_model import engine_config, load_model
from tiny_model import make_tiny_model
from vllm_ck_moe.settings import override_mode, override_packing

# The family, and what differs from its tiny model.
LAYOUTS = {
    "per-expert": ("qwen3_moe", {}),
    "unaligned": ("glm4_moe", {}),  # 80 x 88
    "cut-tiles": ("qwen3_moe", {"moe_intermediate_size": 96}),  # two ranks cut through a tile
    "w1-w3-w2": ("mixtral", {}),
    "transformers-backend": ("qwen2_moe", {}),
    "fused": ("qwen3_moe", {}),
    "granite": ("granitemoe", {}),
    "transposed": ("llama4_text", {}),
    "gpt-oss-bf16": ("gpt_oss", {"intermediate_size": 96}),
}


def write_layout(folder, layout, seed=0, **overrides):
    """Rows and columns differ in magnitude, so that packing rounds, and a part of a row has another largest weight."""
    family, sizes = LAYOUTS[layout]
    make_tiny_model(folder, family, seed, **{"num_hidden_layers": 1} | sizes | overrides)
    if layout == "fused":
        AutoModelForCausalLM.from_pretrained(folder, use_kernels=False).save_pretrained(
            folder, save_original_format=False
        )

    def spread(name, tensor):
        expert = tensor.ndim > 1 and "bias" not in name and (".experts." in name or "put_linear" in name)
        return tensor * torch.randint(-12, 1, tensor.shape).exp2().to(tensor.dtype) if expert else tensor

    rewrite(folder, spread)
    return folder


def tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def rewrite(folder, change):
    changed = {name: change(name, tensor).contiguous() for name, tensor in tensors(folder).items()}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})


def converted(source, pack=False):
    target = source.with_name(f"{source.name}-{'packed' if pack else 'converted'}")
    if not target.exists():
        convert(source, target, pack=pack)
    return target


def load(folder, mode="require", pack=False, **options):
    """The model, with vLLM's configuration as its `test_config`."""
    config = engine_config(folder, **options)
    with override_packing(pack):
        model = load_model(config, mode)
    vars(model)["test_config"] = config
    return model


def load_unprocessed(folder, mode="off", **options):
    """As stock's loader leaves it, before the step that needs a GPU."""
    config = engine_config(folder, **options)
    loader = get_model_loader(config.load_config)
    with override_mode(mode), set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        with DEVICE:
            model = loader.create_model(config, config.model_config)
        for name, param in model.named_parameters():
            if name.endswith("qzeros"):  # symmetric checkpoints leave them as they are
                param.data.zero_()
        loader.load_weights(model, config.model_config)
    return model


def expert_layers(model):
    return [module for name, module in model.named_modules() if name.endswith("routed_experts")]


def addresses(model):
    return {name: param.data_ptr() for name, param in model.named_parameters()}


def _expert_parameters(model):
    layers = expert_layers(model)
    return {f"{layer.layer_name}.{name}": p for layer in layers for name, p in kernel_parameters(layer).items()}


def discard_experts(model):
    """As the deepest sleep does, but to NaN."""
    for param in _expert_parameters(model).values():
        param.untyped_storage().fill_(0xFF)


def assert_same_experts(model, other):
    """Bit for bit."""
    ours, theirs = _expert_parameters(model), _expert_parameters(other)
    assert len(ours) >= 2
    assert {name: (p.dtype, p.shape) for name, p in ours.items()} == {n: (p.dtype, p.shape) for n, p in theirs.items()}
    for name, param in ours.items():
        assert torch.equal(param.flatten().view(torch.uint8), theirs[name].flatten().view(torch.uint8)), name


def assert_packed_memory(model, held, peak):
    """`held` bytes are allocated now that the model has loaded, and at most `peak` were on the way."""
    layers = expert_layers(model)
    first = layers[0]
    plain_layer = 2 * 3 * first.local_num_experts * first.hidden_size * first.intermediate_size_per_partition
    matrices = (param for name, param in _expert_parameters(model).items() if not name.endswith("bias"))
    packed, allowed = sum(param.untyped_storage().nbytes() for param in matrices), 0.76 * plain_layer * len(layers)
    all_else = held - packed
    share, extra = packed / plain_layer / len(layers), (peak - held) / plain_layer
    print(f"experts take {share:.2%} of bf16's memory, and {extra:.2f} of a layer more while loading")
    assert packed <= allowed
    assert 0 < all_else < packed
    assert peak - all_else <= allowed + plain_layer
