"""What can be benchmarked: the named shapes, any model's shape, and the default grid."""

from dataclasses import dataclass

from ck_moe_weights import MoEShape, read_config

NAMED_SHAPES = {
    "granite-1b": MoEShape(32, 8, 1024, 512),
    "qwen3-30b": MoEShape(128, 8, 2048, 768),
    "qwen3-next-tp4": MoEShape(512, 10, 2048, 128),
    "mixtral-tp2": MoEShape(8, 2, 4096, 7168),
    "deepseek-v3-tp8": MoEShape(256, 8, 7168, 256, scoring="sigmoid", selection_bias=True, num_groups=8, top_groups=4),
    "gpt-oss-20b": MoEShape(32, 4, 2880, 2880, activation="swigluoai", expert_bias=True),
}
GRID_SHAPES = ("granite-1b", "qwen3-30b", "qwen3-next-tp4", "mixtral-tp2")
GRID_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16384)

# The spread of the experts' popularity, in units of the spread of one token's logits.
SKEWS = {"uniform": 0.0, "skewed": 1.0}


@dataclass(frozen=True)
class Job:
    """Every cell of one shape: the work of one process."""

    name: str
    shape: MoEShape
    dtype: str = "bfloat16"
    tokens: tuple[int, ...] = GRID_TOKENS
    routings: tuple[str, ...] = ("uniform",)
    stock_backend: str = "auto"

    @property
    def cells(self) -> list[tuple[str, int]]:
        return [(routing, tokens) for routing in self.routings for tokens in self.tokens]


def find_shape(name: str, tp: int = 1) -> MoEShape:
    """One rank's share of a named shape or of a model. Raises ValueError with the cause."""
    try:
        return (NAMED_SHAPES.get(name) or MoEShape.from_config(read_config(name))).split(tp)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
