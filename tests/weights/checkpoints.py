"""Tiny checkpoints in each layout, written by safetensors with no model behind them."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

EXPERTS, LAYERS = 3, 2
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Layout:
    """`parts` gives each matrix's name, and how many times the intermediate size its outputs are; 0 is down."""

    model_type: str
    name: str
    parts: dict
    transposed: bool = False


_APART, _NUMBERED = {"gate_proj": 1, "up_proj": 1, "down_proj": 0}, {"w1": 1, "w3": 1, "w2": 0}
_FUSED = {"gate_up_proj": 2, "down_proj": 0}
_MLP, _EACH = "model.layers.{layer}.mlp.experts.", "{expert}.{part}.weight"
_VL = "model.language_model.layers.{layer}.mlp.experts.{part}"
LAYOUTS = {
    "per-expert": Layout("qwen3_moe", _MLP + _EACH, _APART),
    "per-expert-fused": Layout("qwen3_moe", _MLP + _EACH, _FUSED),
    "mixtral": Layout("mixtral", "model.layers.{layer}.block_sparse_moe.experts." + _EACH, _NUMBERED),
    "fused": Layout("qwen3_5_moe_text", _VL, _FUSED),
    "gemma4": Layout("gemma4_text", "model.language_model.layers.{layer}.experts.{part}", _FUSED),
    "qwen3-vl": Layout("qwen3_vl_moe_text", _VL, _FUSED, transposed=True),
    "llama4": Layout("llama4_text", "language_model.model.layers.{layer}.feed_forward.experts.{part}", _FUSED, True),
    "gpt-oss": Layout("gpt_oss", _MLP + "{part}", _FUSED, transposed=True),
    "nemotron": Layout("nemotron_h", "backbone.layers.{layer}.mixer.experts." + _EACH, {"up_proj": 1, "down_proj": 0}),
    "deepseek-v4": Layout("deepseek_v4", "layers.{layer}.ffn.experts." + _EACH, _NUMBERED),
    "mistral": Layout("mistral", "layers.{layer}.experts." + _EACH, _NUMBERED),
    "step": Layout("step3p5", "model.layers.{layer}.moe.{part}.weight", _APART),
    "inkling": Layout("inkling_text", "model.llm.layers.{layer}.mlp.experts.{part}_weight", {"w13": 2, "w2": 0}),
    "granite": Layout(
        "granitemoe", "model.layers.{layer}.block_sparse_moe.{part}.weight", {"input_linear": 2, "output_linear": 0}
    ),
}


def expert_tensors(layout="per-expert", hidden=80, intermediate=24, dtype=torch.bfloat16, seed=0):
    """Magnitudes span 2**-24 to 1, so that packing rounds many of the weights."""
    layout, generator, tensors = LAYOUTS[layout], torch.Generator().manual_seed(seed), {}
    stack = () if "{expert}" in layout.name else (EXPERTS,)
    for layer in range(LAYERS):
        for expert in range(1 if stack else EXPERTS):
            for part, times in layout.parts.items():
                size = (times * intermediate, hidden) if times else (hidden, intermediate)
                shape = stack + (size[::-1] if layout.transposed else size)
                values = torch.randn(shape, generator=generator) / 2 ** torch.randint(24, shape, generator=generator)
                tensors[layout.name.format(layer=layer, expert=expert, part=part)] = values.to(dtype)
    return tensors


def other_tensors():
    return {
        "model.embed_tokens.weight": torch.arange(50 * 80).view(50, 80).bfloat16(),
        "model.layers.0.mlp.gate.e_score_correction_bias": 7 + 0.001 * torch.arange(8),
        "model.layers.0.mlp.gate.tid2eid": torch.arange(7),
        "model.scalar": torch.tensor(3, dtype=torch.uint8),
        "model.empty": torch.zeros(0, 4),
    }


def write(folder, layout="per-expert", tensors=None, shards=1, config=(), hidden=80, intermediate=24):
    """With several shards, tensors are dealt out in turn, so that an expert's matrices lie apart."""
    folder.mkdir(parents=True)
    tensors = expert_tensors(layout, hidden, intermediate) | other_tensors() if tensors is None else tensors
    (folder / "tokenizer.json").write_text('{"model": "tiny"}')
    routing = {"num_experts": EXPERTS, "num_experts_per_tok": 2}
    if layout == "mistral":
        write_json(
            folder / "params.json", {"dim": hidden, "n_layers": LAYERS, "hidden_dim": intermediate, "moe": routing}
        )
        save_file(tensors, folder / "consolidated.safetensors")
        return folder
    sizes = {"hidden_size": hidden, "moe_intermediate_size": intermediate, "num_hidden_layers": LAYERS}
    write_json(folder / "config.json", {"model_type": LAYOUTS[layout].model_type} | routing | sizes | dict(config))
    names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    places = {name: names[n % shards] if shards > 1 else "model.safetensors" for n, name in enumerate(tensors)}
    for place in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == place}, folder / place, {"format": "pt"})
    if shards > 1:
        write_json(folder / INDEX, {"metadata": {}, "weight_map": places})
    return folder


def write_json(path, value):
    path.write_text(json.dumps(value))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def tensors_of(folder):
    return {name: tensor for path in folder.rglob("*.safetensors") for name, tensor in load_file(path).items()}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def same_bytes(first, second):
    alike = first.dtype == second.dtype and first.shape == second.shape
    return alike and torch.equal(*(tensor.contiguous().flatten().view(torch.uint8) for tensor in (first, second)))
