"""The models that `check` is tried on, and each run's arguments."""

import json
import shutil
from pathlib import Path

from safetensors.torch import save_file
from transformers import AutoConfig

from ck_moe_weights.shards import LFS_POINTER
from tests.plugin.checkpoints import CASES, Checkpoint
from tests.plugin.folders import converted, tensors
from tests.plugin.quantizers import Fp8
from tests.weights.checkpoints import edit_json

REQUIRE, PACK = {"VLLM_CK_MOE": "require"}, {"VLLM_CK_MOE_PACK": "1"}
LAYOUTS = ("per-expert", "unaligned", "transformers-backend", "transposed", "granite")
FORMATS = ("fp8-partial-blocks", "compressed-fp8-channel", "int4-zeros", "gptq-biases", "awq-wna16", "gpt-oss")
LOADED = (*LAYOUTS, *FORMATS, "converted", "packed", "packed at load", "not packed", "mixed")
OWN_TABLE = "sm90x132-16bit-e128-k8-h2048-i192.json"

_FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}}
_NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": []}}
_QWEN3 = "qwen3_moe", "Qwen3MoeForCausalLM", {"num_hidden_layers": 4, "head_dim": 128}
# The sizes are those of the releases, but for the number of layers.
_CONFIGS = {
    "qwen3": (*_QWEN3, {}),
    "qwen3-fp8": (*_QWEN3, _FP8),
    "qwen3-nvfp4": (*_QWEN3, _NVFP4),
    "qwen3-gaps": (*_QWEN3, {"num_hidden_layers": 7, "mlp_only_layers": [3, 5]}),
    "1025-experts": (*_QWEN3, {"num_local_experts": 1025, "num_experts_per_tok": 2}),
    "deepseek-v3": ("deepseek_v3", "DeepseekV3ForCausalLM", {"num_hidden_layers": 5}, _FP8),
    "pointers": (*_QWEN3, {"dtype": None}),  # so vLLM looks in the weights for it
    "dense": ("qwen3", "Qwen3ForCausalLM", {"num_hidden_layers": 1}, {}),
    "unknown": (*_QWEN3, {"model_type": "novel", "architectures": ["NovelForCausalLM"]}),
}


def _configs(root):
    """Folders with a config and no weights."""
    for name, (family, architecture, sizes, edits) in _CONFIGS.items():
        AutoConfig.for_model(family, architectures=[architecture], dtype="bfloat16", **sizes).save_pretrained(
            root / name
        )
        edit_json(root / name / "config.json", **edits)
    (root / "pointers" / "model.safetensors").write_bytes(LFS_POINTER)
    shutil.copytree(Path(__file__).with_name("configs"), root, dirs_exist_ok=True)


def _with_code(source, folder, **edits):
    """Its code leaves a file behind if it runs."""
    shutil.copytree(source, folder)
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()\n")
    classes = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCausalLM"), "custom.Custom")
    edit_json(folder / "config.json", auto_map=classes, **edits)
    return folder


def _mixed(root):
    """An fp8 model whose second layer is in bf16, and a copy whose config does not say so."""
    checkpoint = Checkpoint.write(CASES["fp8-block"], root / "mixed", layers=2)
    second = "model.layers.1.mlp.experts"
    stored = {name: tensor for name, tensor in checkpoint.tensors().items() if second not in name}
    stored |= {name: t.bfloat16() for name, t in tensors(checkpoint.dequantized).items() if second in name}
    save_file(stored, checkpoint.folder / "model.safetensors", {"format": "pt"})
    shutil.copytree(checkpoint.folder, root / "misleading")
    ignored = [*Fp8().config["ignored_layers"], second]
    edit_json(checkpoint.folder / "config.json", quantization_config=Fp8().config | {"ignored_layers": ignored})
    return checkpoint.folder, root / "misleading"


def _cut_short(source, folder):
    shard = shutil.copytree(source, folder) / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    return folder


def _without_an_expert(source, folder):
    shutil.copytree(source, folder)
    kept = {name: tensor for name, tensor in tensors(source).items() if "experts.5.up_proj" not in name}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def _tables(folder, name, text):
    folder.mkdir()
    (folder / name).write_text(text)
    return {"VLLM_CK_MOE_CONFIGS": str(folder)}


def all_jobs(root, sources):
    _configs(root)
    plain, qwen3, deepseek = sources("per-expert"), root / "qwen3", root / "deepseek-v3"
    mixed, misleading = _mixed(root)
    table = json.dumps({"version": 1, "plans": [{"up_to": 1, "grouped": {}}]})
    as_json = {
        **{name: [sources(name), REQUIRE] for name in (*LAYOUTS, *FORMATS)},
        "converted": [converted(plain), REQUIRE],
        "packed": [converted(plain, pack=True), REQUIRE],
        "packed at load": [plain, REQUIRE | PACK],
        "not packed": [sources("int4-zeros"), REQUIRE | PACK],
        "mixed": [mixed, REQUIRE],
        "required in vain": [plain, "--moe-backend", "triton", REQUIRE],
        "misleading": [misleading],
        "missing expert": [_without_an_expert(plain, root / "missing-expert")],
        "cut short": [_cut_short(plain, root / "cut-short")],
        "known type with code": [_with_code(plain, root / "known-code"), "--trust-remote-code"],
        "code only": [
            _with_code(plain, root / "code-only", model_type="custom", architectures=["Custom"]),
            "--trust-remote-code",
        ],
    }
    on_h100 = {
        **{name: [root / name] for name in (*_CONFIGS, "mistral", "deepseek-v4")},
        "tp": [qwen3, "--tp", 2],
        "ep": [qwen3, "--tp", 8, "--ep"],
        "tp of 3": [qwen3, "--tp", 3],
        "two tps": [qwen3, "--tp", 2, "-tp", 4],
        "cut blocks": [root / "qwen3-fp8", "--tp", 16],
        "online": [qwen3, "--quantization", "fp8"],
        "lora": [qwen3, "--", "--enable-lora"],
        "server's own": [qwen3, "--port", 8001, "--reasoning-parser", "qwen3", "-pp", 2, "--nnodes", 2],
        "typo": [qwen3, "--enable-lorry"],
        "low latency": [deepseek, "--ep", "-dp", 8, "--all2all-backend", "deepep_low_latency"],
        "off": [qwen3, {"VLLM_CK_MOE": "off"}],
        "own table": [qwen3, "--tp", 4, _tables(root / "own", OWN_TABLE, table)],
        "damaged table": [qwen3, "--tp", 8, _tables(root / "damaged", OWN_TABLE.replace("192", "96"), table[:-1])],
    }
    as_json |= {name: [model, "--gpu", "H100", *rest] for name, (model, *rest) in on_h100.items()}
    for gpu in ("NVIDIA H200 NVL", "NVIDIA H20-3e", "A100", "AMD Instinct MI300X VF"):
        as_json[gpu] = [qwen3, "--gpu", gpu]
    for_people = {"for people": [root / "qwen3-gaps", "--gpu", "H100"], "mixed for people": [mixed, PACK]}
    return {name: [model, "--json", *rest] for name, (model, *rest) in as_json.items()} | for_people
