"""Arguments for FusedMoEFactory, each beside what vLLM computes for them."""

from ck_moe import Activation

_GPT_OSS = Activation("silu", limit=7.0, alpha=1.702, beta=1.0)

ACTIVATIONS = {
    "silu": ({"activation": "silu"}, Activation("silu")),
    # With this name vLLM reads the limit, and neither alpha nor beta.
    "silu-clamped": ({"activation": "silu", "swiglu_limit": 3.0, "swiglu_alpha": 2.0}, Activation("silu", limit=3.0)),
    "gelu": ({"activation": "gelu", "swiglu_limit": 3.0}, Activation("gelu")),
    "gelu_tanh": ({"activation": "gelu_pytorch_tanh"}, Activation("gelu_tanh")),
    "swigluoai": ({"activation": "swigluoai", "has_bias": True, "swiglu_limit": 3.0}, _GPT_OSS),
    "uninterleave": (
        {"activation": "swigluoai_uninterleave", "swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
        _GPT_OSS,
    ),
    "uninterleave-defaults": (
        {"activation": "swigluoai_uninterleave", "swiglu_limit": 3.0, "has_bias": True},
        Activation("silu", limit=3.0),
    ),
    "swiglustep": ({"activation": "swiglustep"}, Activation("swiglustep", limit=7.0)),
    "situ": (
        {"activation": "situ", "activation_situ_beta": 2.0, "activation_situ_linear_beta": 3.0},
        Activation("situ", gate_cap=2.0, up_cap=3.0),
    ),
    "situ-uncapped": (
        {"activation": "situ", "activation_situ_beta": 2.0, "activation_situ_linear_beta": -1.0},
        Activation("situ", gate_cap=2.0),
    ),
    **{
        f"{kind}_no_mul": ({"activation": f"{kind}_no_mul"}, Activation(kind, gated=False))
        for kind in ("silu", "gelu", "gelu_tanh", "relu2")
    },
}
# Hidden states this large reach every clamp above.
LOUD = 5.0

_GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
_ONE_GROUP = {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}
_SCALED = {"routed_scaling_factor": 2.5}

# "biased" stands for an e_score_correction_bias.
ROUTERS = {
    "softmax": {},
    "softmax-raw": {"renormalize": False},
    "sigmoid": {"scoring_func": "sigmoid"},
    "sigmoid-biased": {"scoring_func": "sigmoid", "biased": True, **_SCALED},
    "softmax-biased": {"biased": True, "renormalize": False, **_SCALED},
    "sqrtsoftplus": {"scoring_func": "sqrtsoftplus", "biased": True, **_SCALED},
    "grouped-sigmoid": {"scoring_func": "sigmoid", "biased": True, **_GROUPS, **_SCALED},
    "grouped-softmax": {"renormalize": False, **_GROUPS, **_SCALED},
    "one-group": {"scoring_func": "sigmoid", "biased": True, **_ONE_GROUP, **_SCALED},
}
