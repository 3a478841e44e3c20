"""The model families whose experts can be converted, and what their configs say of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ck_moe_weights.config import merge_nested
from ck_moe_weights.marker import KEY
from ck_moe_weights.shape import MoEShape

AT_LOAD = "serve it as it is, since the plugin shuffles experts as they load"

# By `model_type`, less any "_text". In all of them, one expert's matrix is [out, in].
_STACKED_IN_OUT = {"gpt_oss", "llama4", "qwen3_vl_moe"}
_FAMILIES = _STACKED_IN_OUT | {
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "kimi_k2", "kimi_linear", "longcat_flash"),
    *("glm4_moe", "glm4_moe_lite", "glm4v_moe", "glm5_next", "glm_moe_dsa"),
    *("granitemoe", "granitemoehybrid", "granitemoeshared"),
    *("mimo_v2", "mimo_v2_flash", "minimax_m2", "minimax_m3", "minimax_m3_vl", "mistral4", "mistral_native", "mixtral"),
    *("qwen2_moe", "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_omni_moe", "qwen4_exp", "qwen4_moe"),
    *("ernie4_5_moe", "exaone_moe", "gemma4", "hy_v3", "inkling", "inkling_mm_model", "lfm2_moe", "nemotron_h"),
    *("olmoe", "phimoe", "step3p5"),
}
_QUANT_METHODS = ("fp8", "compressed-tensors", "gptq", "awq", "mxfp4", "auto-round")


@dataclass(frozen=True)
class Architecture:
    """`transposed` is about stacks of experts. Layers from `layers` on are for multi-token prediction."""

    family: str
    shape: MoEShape
    layers: int | None
    transposed: bool
    quant_method: Any

    @classmethod
    def from_config(cls, config: dict[str, Any], mistral: bool = False) -> Architecture:
        """Raises ValueError with the reason if the model cannot be converted. `mistral` is for a params.json."""
        if KEY in config:
            raise ValueError(f"it is converted already (its config has the key {KEY})")
        merged = _from_mistral(config) if mistral else merge_nested(merge_nested(config))
        if isinstance(mlx := merged.get("quantization"), dict) and {"bits", "group_size"} <= mlx.keys():
            raise ValueError("these are MLX weights, which vLLM does not load")
        model_type = merged.get("model_type")
        family = str(model_type).removesuffix("_text")
        if family not in _FAMILIES:
            raise ValueError(
                f"the converter does not know where the architecture {model_type!r} keeps its experts, if it has any; "
                f"{AT_LOAD}"
            )
        # LongCat's `num_hidden_layers` counts each layer's two halves.
        layers = merged.get("num_layers" if family == "longcat_flash" else "num_hidden_layers")
        if layers is not None and (type(layers) is not int or layers < 1):
            raise ValueError(f"the number of layers in the config cannot be {layers!r}")
        settings = merged.get("quantization_config") or merged.get("compression_config")
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        return cls(family, MoEShape.from_config(merged), layers, family in _STACKED_IN_OUT, method)

    @property
    def known_quantization(self) -> bool:
        return self.quant_method is None or str(self.quant_method).lower() in _QUANT_METHODS


def _from_mistral(params: dict[str, Any]) -> dict[str, Any]:
    """Mistral's own spelling of the few settings that matter here."""
    moe = params["moe"] if isinstance(params.get("moe"), dict) else {}
    sizes = {"hidden_size": params.get("dim"), "num_hidden_layers": params.get("n_layers")}
    width = moe.get("expert_hidden_dim") or params.get("hidden_dim")
    return moe | sizes | {"model_type": "mistral_native", "intermediate_size": width}
