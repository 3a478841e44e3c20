"""What `convert`, `revert` and `verify` return."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ck_moe_weights.marker import Matrix


@dataclass
class Report:
    """Sizes are in bytes. What does not apply, or is not known in a dry run, is None."""

    source: str
    destination: str
    packed: bool
    dry_run: bool = False
    matrices: list[dict[str, Any]] = field(default_factory=list)
    tensors: int | None = None
    left_out: list[str] = field(default_factory=list)
    download_bytes: int | None = None
    source_bytes: int | None = None
    destination_bytes: int | None = None
    free_bytes: int | None = None
    resumed_bytes: int = 0
    rounded_weights: int = 0


def count_kinds(matrices: dict[str, Matrix]) -> list[dict[str, Any]]:
    return [
        {"pattern": kind.pattern, "count": count, "shape": list(kind.shape), "stored_shape": list(kind.stored_shape)}
        for kind, count in Counter(matrices.values()).items()
    ]
