"""What a run of ops found, as tables for people and as JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from rich.console import Console
from rich.text import Text

from vllm_ck_moe.bench.ops.catalog import OPS, OpJob
from vllm_ck_moe.bench.ops.shapes import OpShape
from vllm_ck_moe.bench.tables import new_table, row_style, show_environment, time_figures
from vllm_ck_moe.bench.workload import FLOPS_PER_SECOND, FLOPS_PER_SECOND_8_BIT, least_us

SIDES = ("peer", "ours")
ALL = "all"
_LAUNCH_US = 1.0  # A floor below the cost of any launch is no yardstick.


@dataclass
class OpCell:
    """One op on one shape. A side has no time if it failed, and `failure` says why. Errors are relative L2."""

    op: str
    shape: str
    kind: str
    peer: str
    moved_bytes: int
    floor_us: float
    ours_us: float | None = None
    peer_us: float | None = None
    ours_error: float | None = None
    peer_error: float | None = None
    prepare_seconds: float | None = None
    failure: str | None = None

    @classmethod
    def of(cls, op: str, shape: OpShape, failure: str | None = None) -> OpCell:
        floor = least_us(*shape.work, FLOPS_PER_SECOND_8_BIT if shape.dtype == "fp8" else FLOPS_PER_SECOND)
        return cls(op, shape.name, shape.kind, shape.peer, shape.work.moved_bytes, floor, failure=failure)

    @property
    def speedup(self) -> float | None:
        return self.peer_us / self.ours_us if self.peer_us and self.ours_us else None

    @property
    def over_floor(self) -> float | None:
        return self.ours_us / self.floor_us if self.ours_us and self.floor_us >= _LAUNCH_US else None

    @property
    def bandwidth_share(self) -> float | None:
        return least_us(self.moved_bytes) / self.ours_us if self.ours_us and self.over_floor else None

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {name: getattr(self, name) for name in ("speedup", "over_floor", "bandwidth_share")}


@dataclass
class OpResult:
    job: OpJob
    cells: list[OpCell] = field(default_factory=list)
    log: Path | None = None  # kept when a cell fails

    def fail_the_rest(self, reason: str) -> None:
        done = {cell.shape for cell in self.cells}
        self.cells += [OpCell.of(self.job.op, shape, reason) for shape in self.job.cells if shape.name not in done]


@dataclass(frozen=True)
class OpSummary:
    """Of the cells in which both sides were timed. The last two are geometric means, of the cells that have them."""

    cells: int
    failed: int
    geometric_mean: float
    worst: float
    worst_shape: str
    over_floor: float | None
    bandwidth_share: float | None

    @classmethod
    def of(cls, cells: list[OpCell]) -> OpSummary:
        timed = [cell for cell in cells if cell.speedup]
        speedups = [(cell.speedup, cell.shape) for cell in timed if cell.speedup]
        floored = [cell for cell in timed if cell.over_floor]
        shares = (
            geometric_mean(getattr(cell, name) for cell in floored) if floored else None
            for name in ("over_floor", "bandwidth_share")
        )
        mean = geometric_mean(speedup for speedup, _ in speedups)
        return cls(len(timed), len(cells) - len(timed), mean, *min(speedups), *shares)

    def __str__(self) -> str:
        failed = f" ({self.failed} more failed)" if self.failed else ""
        floor = (
            f"; {self.over_floor:.2f}x the floor, {self.bandwidth_share:.0%} of bandwidth" if self.over_floor else ""
        )
        return (
            f"geometric mean {self.geometric_mean:.3f}x the peer over {self.cells} cells{failed}; "
            f"worst {self.worst:.3f}x, {self.worst_shape}{floor}"
        )


def summarize(cells: list[OpCell]) -> dict[str, OpSummary]:
    """For each kind of shape among one op's cells, and for all of them if they have one peer."""
    kinds = {cell.kind: [other for other in cells if other.kind == cell.kind] for cell in cells if cell.kind}
    if len({cell.peer for cell in cells}) == 1:
        kinds[ALL] = cells
    return {kind: OpSummary.of(each) for kind, each in kinds.items() if any(c.speedup for c in each)}


@dataclass(frozen=True)
class OpReport:
    environment: dict[str, str]
    results: list[OpResult]

    @property
    def by_op(self) -> dict[str, list[OpCell]]:
        """In the catalog's order, whichever process had them."""
        found = {(cell.op, cell.shape): cell for result in self.results for cell in result.cells}
        return {
            op: [found[op, shape.name] for shape in OPS[op].shapes if (op, shape.name) in found]
            for op in dict.fromkeys(op for op, _ in found)
        }

    @property
    def failures(self) -> list[str]:
        """One line for each reason in each process."""
        lines = []
        for result in self.results:
            log = f" (log: {result.log})" if result.log else ""
            for failure in dict.fromkeys(cell.failure for cell in result.cells if cell.failure):
                first, *others = (cell.shape for cell in result.cells if cell.failure == failure)
                lines.append(f"{result.job.op}, {first}{f' and {len(others)} more' if others else ''}: {failure}{log}")
        return lines

    def as_json(self) -> dict[str, Any]:
        return {
            "environment": self.environment,
            "cells": [cell.as_json() for cells in self.by_op.values() for cell in cells],
            "summary": {
                op: {kind: asdict(summary) for kind, summary in summarize(cells).items()}
                for op, cells in self.by_op.items()
            },
        }

    def show(self, console: Console) -> None:
        show_environment(console, self.environment)
        for op, cells in self.by_op.items():
            console.print(Text(f"\n{op}, beside {' or '.join(dict.fromkeys(c.peer for c in cells))}"), soft_wrap=True)
            table = new_table(["shape", "kind"], ["ours us", "peer us", "floor us", "speed-up", "over floor", "of BW"])
            for cell in cells:
                figures = time_figures(cell.speedup, cell.ours_us, cell.peer_us, cell.floor_us)
                shares = [f"{cell.over_floor:,.2f}x", f"{cell.bandwidth_share:.0%}"] if cell.over_floor else ["-", "-"]
                table.add_row(cell.shape, cell.kind, *figures, *shares, style=row_style(cell.speedup))
            console.print(table)
            for kind, summary in summarize(cells).items():
                console.print(Text(f"{kind}: {summary}"), soft_wrap=True)
