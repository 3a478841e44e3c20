"""How a model's routed experts are quantized, from the many ways in which configs spell it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ck_moe_weights.config import merge_nested

_INT4_GROUPS = (32, 64, 128)


@dataclass(frozen=True)
class Quantization:
    """The fields are named as in `ck_moe.Scheme`. `block` is the rows and depth that share a scale; None is all."""

    format: str
    block: tuple[int | None, int | None]
    zero_points: bool = False

    @property
    def bits(self) -> int:
        return 8 if self.format in ("fp8", "int8") else 4

    @property
    def quantize_inputs(self) -> bool:
        return self.bits == 8

    @property
    def bytes_per_weight(self) -> float:
        """With the scales and zero points of 4-bit groups. Those of 8-bit formats are too few to count."""
        if self.bits == 8:
            return 1
        group_bytes = 1 if self.format == "mxfp4" else 2 + self.zero_points / 2
        return 0.5 + group_bytes / (self.block[1] or 1)


def _int4_name(group: int, zero_points: bool) -> str:
    return "int4" + ("" if group == 128 else f"-g{group}") + ("-zp" if zero_points else "")


QUANTIZATIONS = {
    "fp8-block": Quantization("fp8", (128, 128)),
    "fp8-channel": Quantization("fp8", (1, None)),
    "fp8-tensor": Quantization("fp8", (None, None)),
    "int8": Quantization("int8", (1, None)),
    **{
        _int4_name(group, zero_points): Quantization("int4", (1, group), zero_points)
        for zero_points in (False, True)
        for group in reversed(_INT4_GROUPS)
    },
    "mxfp4": Quantization("mxfp4", (1, 32)),
}


def quantization_name(config: dict[str, Any]) -> str | None:
    """The key in QUANTIZATIONS, or None for plain weights. Raises ValueError for any other scheme."""
    config = merge_nested(config)
    settings = config.get("quantization_config") or config.get("compression_config")
    if not settings:
        return None
    try:
        method = settings.get("quant_method")
        name = _recognize(method, config | settings)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"its quantization_config is malformed ({type(error).__name__}: {error})") from error
    if name not in QUANTIZATIONS:
        raise ValueError(f"its quantization_config ({method}) matches no known format")
    return name


def _recognize(method: str | None, settings: dict[str, Any]) -> str | None:
    if method == "mxfp4" or (method == "fp8" and settings.get("expert_dtype") in ("fp4", "mxfp4")):
        return "mxfp4"
    if method == "fp8":
        block = settings.get("weight_block_size")
        return "fp8-tensor" if block is None else "fp8-block" if block == [128, 128] else None
    if method == "gptq" and settings["bits"] == 4 and not settings.get("desc_act"):
        return _int4_name(settings["group_size"], not settings.get("sym", True))
    if method == "awq" and settings["bits"] == 4:
        return _int4_name(settings["group_size"], settings.get("zero_point", True))
    if method == "compressed-tensors":
        # Which of several groups holds the experts depends on the model's module names.
        names = {_recognize_group(group) for group in settings["config_groups"].values()}
        return names.pop() if len(names) == 1 else None
    return None


def _recognize_group(group: dict[str, Any]) -> str | None:
    weights, inputs = group["weights"], group.get("input_activations")
    kind = weights.get("type", "int"), weights["num_bits"], inputs["num_bits"] if inputs else 16
    strategy, symmetric = weights.get("strategy"), weights.get("symmetric", True)
    if kind == ("float", 8, 8) and weights.get("block_structure") in (None, [128, 128]):
        return f"fp8-{strategy}"
    if kind == ("int", 8, 8) and strategy == "channel" and symmetric:
        return "int8"
    if kind == ("int", 4, 16) and weights.get("actorder") not in ("group", "dynamic", True):
        return _int4_name(weights.get("group_size"), not symmetric)
    return "mxfp4" if kind == ("float", 4, 16) and weights.get("group_size") == 32 else None
