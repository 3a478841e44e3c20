"""Checkpoints from transformers and the quantizers' own libraries convert, and transformers then refuses them."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ck_moe_weights import convert
from tests.plugin.checkpoints import CASES, Checkpoint
from tests.weights.round_trip import round_trip

_SIZES = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32}
_VISION = {
    "qwen3_vl_moe": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": []},
    "step3p7": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2},
    "inkling_mm_model": _TOWER | {"num_hidden_layers": 8, "patch_size": 4, "text_hidden_size": 64},
}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4},
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 32},
    "qwen3_vl_moe": {"num_experts": 4},
    "gemma4_text": {"num_experts": 4, "top_k_experts": 2, "enable_moe_block": True, "vocab_size_per_layer_input": 32},
    "deepseek_v4": {"n_routed_experts": 4, "num_key_value_heads": 1, "q_lora_rank": 32, "o_lora_rank": 32},
    "step3p7": {"n_routed_experts": 4, "mlp_layer_types": ["sparse"], "share_expert_dim": 32},
    "inkling_mm_model": {"n_routed_experts": 4, "mlp_layer_types": ["sparse"]},
    "nemotron_h": {"n_routed_experts": 4, "layers_block_type": ["moe"], "moe_shared_expert_intermediate_size": 32},
}
_MISMATCH = "ignore_mismatched_sizes|conversion"


def _save(folder, family, original_format):
    if family not in _VISION:
        kind, config = transformers.AutoModelForCausalLM, _SIZES | FAMILIES[family]
    else:
        kind = transformers.AutoModelForImageTextToText
        config = {"text_config": _SIZES | FAMILIES[family], "vision_config": _VISION[family]}
    model = kind.from_config(transformers.AutoConfig.for_model(family, **config), dtype=torch.bfloat16)
    model.save_pretrained(folder, save_original_format=original_format)
    if family == "qwen3_vl_moe":  # as it was released
        tensors = load_file(folder / "model.safetensors")
        turned = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
        save_file(tensors | turned, folder / "model.safetensors", {"format": "pt"})
    return kind


@pytest.mark.parametrize(
    ("family", "original_format"), [*((family, True) for family in FAMILIES), ("qwen3_moe", False)]
)
def test_transformers_refuses_each_layout(tmp_path, family, original_format):
    kind = _save(tmp_path / "source", family, original_format)
    kind.from_pretrained(tmp_path / "source")
    for pack in (False, True):
        assert round_trip(tmp_path / "source", pack)
        with pytest.raises(RuntimeError, match=_MISMATCH):
            kind.from_pretrained(tmp_path / f"converted-{pack}")


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.quantizer.config])
def test_each_quantized_format(tmp_path, name):
    case = CASES[name]
    source = Checkpoint.write(case, tmp_path / "source").folder
    matrices = round_trip(source)
    assert len(matrices) == (2 if case.family == "gpt_oss" else 3 * case.experts)
    assert {matrix.transposed for matrix in matrices.values()} == {name.startswith(("gptq", "awq"))}
    with pytest.raises(ValueError, match="only bfloat16 experts can be packed"):
        convert(source, tmp_path / "packed", pack=True)


# transformers needs other libraries for GPTQ and AWQ, and does not load the int8 source either.
@pytest.mark.parametrize(
    "name", ["fp8-block", "fp8-tensor", "gpt-oss", "int4", "compressed-fp8-channel", "compressed-mxfp4"]
)
def test_transformers_refuses_quantized_formats(tmp_path, target, name):
    source = Checkpoint.write(CASES[name], tmp_path / "source").folder
    transformers.AutoModelForCausalLM.from_pretrained(source)
    convert(source, target)
    with pytest.raises(RuntimeError, match=_MISMATCH):
        transformers.AutoModelForCausalLM.from_pretrained(target)
