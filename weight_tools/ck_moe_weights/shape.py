"""The shape of a model's routed experts, from the many ways in which configs spell it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ck_moe_weights.config import merge_nested

# For each size, the first of these keys that is set. `intermediate_size` is the dense width wherever another is given.
_SIZE_KEYS = {
    "experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"),
    "top_k": ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k"),
    "hidden": ("moe_latent_size", "routed_expert_hidden_size", "hidden_size"),
    "intermediate": ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"),
}

_ACTIVATION_ALIASES = {"gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}

# What model code fixes and the config leaves out or misstates, by the start of `model_type`.
_BIASED_SIGMOID: dict[str, Any] = {"scoring": "sigmoid", "selection_bias": True}
_FAMILIES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(
        ("deepseek_v3", "glm4_moe", "glm_moe", "hy_v3", "kimi", "lfm2_moe", "mimo_v2", "minimax_m2", "step3p5"),
        _BIASED_SIGMOID,
    ),
    "deepseek_v4": {"selection_bias": True},
    "gpt_oss": {"activation": "swigluoai", "limit": None, "expert_bias": True},
    "llama4": {"scoring": "sigmoid", "renormalize": False, "weight_on_input": True},
    "longcat_flash": {"selection_bias": True, "renormalize": False},
    "minimax_m3": _BIASED_SIGMOID | {"activation": "swigluoai_uninterleave", "limit": 7.0, "alpha": 1.702, "beta": 1.0},
    "nemotron_h": _BIASED_SIGMOID | {"activation": "relu2_no_mul"},
}


@dataclass(frozen=True)
class MoEShape:
    """One MoE layer. The routing and activation fields are named as in `ck_moe.Routing` and `ck_moe.Activation`."""

    experts: int
    top_k: int
    hidden: int
    intermediate: int
    scoring: str = "softmax"
    renormalize: bool = True
    selection_bias: bool = False
    num_groups: int = 1
    top_groups: int = 1
    activation: str = "silu"
    limit: float | None = None
    alpha: float | None = None
    beta: float | None = None
    gate_cap: float | None = None
    up_cap: float | None = None
    expert_bias: bool = False
    weight_on_input: bool = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> MoEShape:
        """Raises ValueError naming the key when the config describes no MoE layer."""
        config = merge_nested(config)
        fields: dict[str, Any] = {name: _count(config, keys) for name, keys in _SIZE_KEYS.items()}
        if fields["top_k"] > fields["experts"]:
            raise ValueError(f"the config picks {fields['top_k']} of only {fields['experts']} experts")
        activation = _setting(config, ("hidden_activation", "hidden_act"), str, "silu")
        fields.update(
            scoring=_setting(config, ("scoring_func",), str, "softmax"),
            renormalize=_setting(config, ("norm_topk_prob", "moe_renormalize"), bool, True),
            selection_bias=config.get("topk_method") == "noaux_tc",
            num_groups=_count(config, ("n_group", "num_expert_group"), default=1),
            top_groups=_count(config, ("topk_group",), default=1),
            activation=_ACTIVATION_ALIASES.get(activation, activation),
            limit=_setting(config, ("swiglu_limit",), (int, float)) or None,
        )
        if activation == "situ":
            fields["gate_cap"] = _setting(config, ("activation_situ_beta",), (int, float))
            fields["up_cap"] = _setting(config, ("activation_situ_linear_beta",), (int, float))
        for family, fixed in _FAMILIES.items():
            if _setting(config, ("model_type",), str, "").startswith(family):
                fields.update(fixed)
        return cls(**fields)

    def split(self, ranks: int) -> MoEShape:
        """One rank's share under tensor parallelism."""
        if ranks < 1 or self.intermediate % ranks:
            raise ValueError(f"the intermediate size {self.intermediate} does not divide among {ranks} ranks")
        return replace(self, intermediate=self.intermediate // ranks)

    @property
    def gated(self) -> bool:
        return not self.activation.endswith("_no_mul")

    @property
    def weights_per_expert(self) -> int:
        return (3 if self.gated else 2) * self.hidden * self.intermediate


def _first(config: dict[str, Any], keys: tuple[str, ...]) -> tuple[str, Any]:
    return next(((key, config[key]) for key in keys if config.get(key) is not None), (keys[0], None))


def _setting(config: dict[str, Any], keys: tuple[str, ...], kind: type | tuple[type, ...], default: Any = None) -> Any:
    key, value = _first(config, keys)
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"{key} in the config cannot be {value!r}")
    return default if value is None else value


def _count(config: dict[str, Any], keys: tuple[str, ...], default: int | None = None) -> int:
    key, value = _first(config, keys)
    if value is None:
        if default is None:
            raise ValueError(f"not a known MoE model: the config sets none of {', '.join(keys)}")
        return default
    if isinstance(value, list) and value and all(item == value[0] for item in value):
        value = value[0]  # Some configs repeat a size for each layer.
    if type(value) is not int or value < 1:
        raise ValueError(f"{key} in the config must be one positive integer, not {value!r}")
    return value
