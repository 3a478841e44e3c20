"""Small MoE checkpoints with seeded random weights, made on the spot."""

import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 256

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 64, "norm_topk_prob": True},
    # Served by vLLM's Transformers back end. No renormalising, and a gated shared expert.
    "qwen2_moe": {"num_experts": 6, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 64},
    # Grouped sigmoid routing with a bias and a scale, a shared expert, and sizes that fit no tile.
    "glm4_moe": {
        "hidden_size": 80,
        "moe_intermediate_size": 88,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 0,
    },
    # Expert biases, interleaved gate and up rows, and a clamp.
    "gpt_oss": {"num_local_experts": 4, "max_position_embeddings": 131072},
    "granitemoe": {"num_local_experts": 8},
    "mixtral": {"num_local_experts": 4},
    # Stacks of [in, out] matrices, which the model's own loader cuts.
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 64},
}


def make_tiny_model(
    folder: Path, family: str = "qwen3_moe", seed: int = 0, gains: dict[str, float] | None = None, **overrides: Any
) -> Path:
    """Save a bfloat16 checkpoint, with no tokenizer, in `folder`. `gains` scales tensors by the end of their names."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **_COMMON | _FAMILIES.get(family, {}) | overrides)
    model = AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        # These start as constants, which would hide a fault.
        if name.endswith(("proj_bias", "e_score_correction_bias")):
            tensor.normal_(std=0.2)
        elif name.endswith("per_expert_scale"):
            tensor.uniform_(0.25, 2)
        tensor *= math.prod(gain for end, gain in (gains or {}).items() if name.endswith(end))
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder
