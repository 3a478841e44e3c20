"""Reading a MoE shape from a config. Where transformers knows the model, the config is its own default."""

import json
from dataclasses import replace

import pytest

from ck_moe_weights import MoEShape
from vllm_ck_moe.bench.shapes import NAMED_SHAPES, find_shape

QWEN = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
BIASED_SIGMOID = {"scoring": "sigmoid", "selection_bias": True}


@pytest.mark.parametrize(
    ("model_type", "tp", "expected"),
    [
        ("mixtral", 2, NAMED_SHAPES["mixtral-tp2"]),
        ("qwen3_next", 4, NAMED_SHAPES["qwen3-next-tp4"]),
        ("deepseek_v3", 8, NAMED_SHAPES["deepseek-v3-tp8"]),
        ("gpt_oss", 1, replace(NAMED_SHAPES["gpt-oss-20b"], experts=128)),
        ("qwen2_moe", 1, MoEShape(60, 4, 2048, 1408, renormalize=False)),
        ("qwen3_5_moe", 1, MoEShape(256, 8, 2048, 512)),
        ("glm4_moe", 8, MoEShape(128, 8, 4096, 176, **BIASED_SIGMOID)),
        ("minimax_m2", 1, MoEShape(256, 8, 3072, 1536, **BIASED_SIGMOID)),
        ("deepseek_v4", 1, MoEShape(256, 6, 4096, 2048, "sqrtsoftplus", selection_bias=True, limit=10)),
        ("llama4", 8, MoEShape(16, 1, 5120, 1024, "sigmoid", renormalize=False, weight_on_input=True)),
        ("nemotron_h", 1, MoEShape(8, 2, 4096, 7688, activation="relu2_no_mul", **BIASED_SIGMOID)),
        ("ernie4_5_moe", 1, MoEShape(64, 6, 2560, 1536)),
    ],
)
def test_configs_as_transformers_writes_them(tmp_path, model_type, tp, expected):
    transformers = pytest.importorskip("transformers")
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    assert find_shape(str(tmp_path), tp) == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"moe_latent_size": 1024}, {"hidden": 1024}),
        ({"moe_latent_size": None, "n_group": None, "swiglu_limit": 0}, {}),
        ({"num_experts_per_tok": None, "moe_topk": [4, 4, 4]}, {"top_k": 4}),
        ({"text_config": {"hidden_size": 512}, "vision_config": {"num_experts": 4}}, {"hidden": 512}),
        ({"hidden_activation": "gelu_pytorch_tanh"}, {"activation": "gelu_tanh"}),
        ({"hidden_act": "situ", "activation_situ_beta": 4}, {"activation": "situ", "gate_cap": 4}),
        ({"scoring_func": "sigmoid", "topk_method": "noaux_tc"}, BIASED_SIGMOID),
    ],
)
def test_other_spellings(change, expected):
    assert MoEShape.from_config(QWEN | change) == replace(NAMED_SHAPES["qwen3-30b"], **expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_with_bare_infinity(tmp_path, encoding):
    path = tmp_path / "my config.json"
    path.write_text(json.dumps(QWEN | {"time_step_limit": [0, float("inf")]}), encoding)
    assert find_shape(str(path)) == NAMED_SHAPES["qwen3-30b"]


def test_a_hub_name_fetches_only_the_config(tmp_path, monkeypatch):
    (tmp_path / "blob").write_text(json.dumps(QWEN))
    files = {("owner/model", "config.json"): tmp_path / "blob"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *key, revision: files[key])
    assert find_shape("owner/model") == NAMED_SHAPES["qwen3-30b"]
    with pytest.raises(ValueError, match="owner/other is no folder, and could not be fetched from Hugging Face"):
        find_shape("owner/other")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[]", "JSON object"),
        (json.dumps({"hidden_size": 768, "intermediate_size": 3072}), "not a known MoE model"),
        (json.dumps(QWEN | {"hidden_size": "2048"}), "hidden_size"),
        (json.dumps(QWEN | {"num_experts": 0}), "num_experts"),
        (json.dumps(QWEN | {"num_experts_per_tok": [4, 8]}), "num_experts_per_tok"),
        (json.dumps(QWEN | {"num_experts": 4}), "8 of only 4"),
        (json.dumps(QWEN | {"norm_topk_prob": "false"}), "norm_topk_prob"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_configs_name_the_cause(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        find_shape(str(tmp_path))
