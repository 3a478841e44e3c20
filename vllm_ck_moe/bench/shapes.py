"""What can be benchmarked: the named shapes, any model's shape, the formats, and the two grids."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ck_moe_weights import QUANTIZATIONS, MoEShape, Quantization, quantization_name, read_config
from ck_moe_weights.marker import Marker

NAMED_SHAPES = {
    "granite-1b": MoEShape(32, 8, 1024, 512),
    "qwen3-30b": MoEShape(128, 8, 2048, 768),
    "qwen3-next-tp4": MoEShape(512, 10, 2048, 128),
    "mixtral-tp2": MoEShape(8, 2, 4096, 7168),
    "deepseek-v3-tp8": MoEShape(256, 8, 7168, 256, scoring="sigmoid", selection_bias=True, num_groups=8, top_groups=4),
    "gpt-oss-20b": MoEShape(32, 4, 2880, 2880, activation="swigluoai", expert_bias=True),
}
GRID_SHAPES = ("granite-1b", "qwen3-30b", "qwen3-next-tp4", "mixtral-tp2")
QUANTIZED_GRID = {
    "granite-1b": ("fp8-block",),
    "qwen3-30b": ("fp8-block", "fp8-channel", "int8", "int4"),
    "qwen3-next-tp4": ("fp8-block",),
    "mixtral-tp2": ("fp8-channel",),
    "deepseek-v3-tp8": ("fp8-block", "int4"),
    "gpt-oss-20b": ("mxfp4",),
}
GRID_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16384)

PLAIN = "16bit"
PACKED = "12bit"  # on our side; stock has the same weights in bf16
FORMATS = ("auto", "grid", PLAIN, PACKED, *QUANTIZATIONS)

# The spread of the experts' popularity, in units of the spread of one token's logits.
SKEWS = {"uniform": 0.0, "skewed": 1.0}


@dataclass(frozen=True)
class Job:
    """Every cell of one shape in one format: the work of one process."""

    name: str
    shape: MoEShape
    dtype: str = "bfloat16"
    tokens: tuple[int, ...] = GRID_TOKENS
    routings: tuple[str, ...] = ("uniform",)
    stock_backend: str = "auto"
    format: str = PLAIN

    @property
    def quantization(self) -> Quantization | None:
        return QUANTIZATIONS.get(self.format)

    @property
    def packed(self) -> bool:
        return self.format == PACKED

    @property
    def bytes_per_weight(self) -> float:
        return self.quantization.bytes_per_weight if self.quantization else 2

    @property
    def cells(self) -> list[tuple[str, int]]:
        return [(routing, tokens) for routing in self.routings for tokens in self.tokens]


def check_name(name: str) -> None:
    if name not in NAMED_SHAPES and "/" not in name and not os.path.exists(os.path.expanduser(name)):
        raise ValueError(
            f"{name} is no folder, no Hugging Face name (owner/model) and no named shape: {', '.join(NAMED_SHAPES)}"
        )


def find_shape(name: str, tp: int = 1) -> MoEShape:
    """One rank's share of a named shape or of a model. Raises ValueError with the cause."""
    check_name(name)
    config = _config(name)
    try:
        return (NAMED_SHAPES.get(name) or MoEShape.from_config(config)).split(tp)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error


def find_formats(name: str, asked: list[str], warn: Callable[[str], None]) -> list[str]:
    """`asked` with "auto" and "grid" spelled out for a named shape or a model. Raises ValueError with the cause."""
    formats: list[str] = []
    for format in asked:
        if format not in FORMATS:
            raise ValueError(f"--format takes {', '.join(FORMATS)}, not {format!r}")
        if format != "grid":
            formats.append(_own_format(name, warn) if format == "auto" else format)
        elif name in QUANTIZED_GRID:
            formats += QUANTIZED_GRID[name]
        else:
            raise ValueError(f"{name}: --format grid is for the named shapes, {', '.join(QUANTIZED_GRID)}")
    return list(dict.fromkeys(formats))


def _config(name: str) -> dict[str, Any]:
    return {} if name in NAMED_SHAPES else read_config(name)


def _own_format(name: str, warn: Callable[[str], None]) -> str:
    config = _config(name)
    try:
        marker = Marker.from_config(config)
        return PACKED if marker and marker.packed else quantization_name(config) or PLAIN
    except ValueError as error:
        warn(f"{name}: {error}, so it is timed with 16-bit weights")
        return PLAIN


def token_counts(text: str) -> tuple[int, ...]:
    words = [word.strip() for word in text.split(",")]
    # A leading zero is a thousands separator misread, as in "4,096".
    if not all(word.isdecimal() and not word.startswith("0") for word in words):
        raise ValueError(f"--tokens takes positive whole numbers separated by commas, such as 1,16,4096, not {text!r}")
    return tuple(sorted(set(map(int, words))))
