"""A tiny model of each family, with the routing and experts of its published models.

All have 16 experts of 128 x 64, so that a GPU compiles few kernels.
"""

from tests.plugin.scoring import random_prompts
from tiny_model import VOCABULARY, make_tiny_model

_LOCAL = {"num_local_experts": 16, "num_experts_per_tok": 4}
_QWEN = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
_MILD_BIAS = {"gains": {"e_score_correction_bias": 0.25}}  # A larger one would leave some experts unused.
_ROUTED = {"n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 64, "n_shared_experts": 1}
_ROUTED |= {"hidden_size": 128, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5} | _MILD_BIAS
_LATENT_ATTENTION = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32}
# vLLM reads these keys of the published configurations, which transformers does not write.
_SIGMOID_WITH_BIAS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "use_routing_bias": True}

# transformers' model type, and the rest of the arguments of `make_tiny_model`.
FAMILIES = {
    "Mixtral": ("mixtral", _LOCAL | {"num_experts_per_tok": 2}),
    "Qwen2-MoE": ("qwen2_moe", _QWEN),
    "Qwen3-MoE": ("qwen3_moe", _QWEN),
    "Qwen3-Next": (
        "qwen3_next",
        _QWEN | {"shared_expert_intermediate_size": 64, "layer_types": 2 * ["full_attention"]},
    ),
    "DeepSeek-V3": (
        "deepseek_v3",
        _ROUTED
        | _SIGMOID_WITH_BIAS
        | _LATENT_ATTENTION
        | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 0, "v_head_dim": 64, "head_dim": 32},
    ),
    "GLM-4.5": ("glm4_moe", _ROUTED),
    # A third of the gate and up values pass the clamp.
    "gpt-oss": ("gpt_oss", _LOCAL | {"gains": {"gate_up_proj": 8, "gate_up_proj_bias": 16, "down_proj": 1 / 16}}),
    "Granite": ("granitemoe", _LOCAL),
    "OLMoE": ("olmoe", _QWEN),
    # With chunks, vLLM hands its Triton attention a NumPy bool, which does not compile.
    "Llama 4": ("llama4_text", _LOCAL | {"num_experts_per_tok": 1, "attention_chunk_size": None}),
    "Gemma 4": (
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 4, "moe_intermediate_size": 64}
        | {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 64}
        | {"hidden_size_per_layer_input": 0},
    ),
    "Nemotron-H": (
        "nemotron_h",
        _ROUTED
        | {"hidden_size": 256, "moe_latent_size": 128, "moe_shared_expert_intermediate_size": 64}
        | {"hybrid_override_pattern": "*E*E", "num_hidden_layers": 4}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 1},  # they size the KV blocks
    ),
    "MiniMax-M2": ("minimax_m2", _LOCAL | _SIGMOID_WITH_BIAS | _MILD_BIAS | {"rotary_dim": 32}),
}
# DeepSeek-V3 then expands its latent keys and values, and any attention back end can run it.
ENVIRONMENT = {"VLLM_MLA_DISABLE": "1"}


def write_family(folder, name):
    model_type, arguments = FAMILIES[name]
    return make_tiny_model(folder / name.replace(" ", "-"), model_type, **arguments)


def engine_job(model, batches, **options):
    """`batches` holds each one's prompt lengths, and the tokens to generate."""
    return {
        "model": str(model),
        "batches": [(random_prompts(lengths, VOCABULARY), new_tokens) for lengths, new_tokens in batches],
        # With prefix caching, vLLM insists on Nemotron-H's Mamba layers.
        "options": options | {"enable_prefix_caching": False},
        "inspect": "tests.families.traits:of_model",
    }
