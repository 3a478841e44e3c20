"""What a run found, as a table for people and as JSON."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from rich.console import Console
from rich.text import Text

from ck_moe.reference import PROMISED_ERROR, RelativeError
from ck_moe_weights import QUANTIZATIONS
from vllm_ck_moe.bench.shapes import PACKED, PLAIN, Job
from vllm_ck_moe.bench.tables import new_table, row_style, show_environment, time_figures

# Stock makes no promise and rounds more often. Its bound only proves that it computes the same layer.
STOCK_ERROR = RelativeError(overall=2e-2, worst_row=4e-2)
# For either side, where activations may be quantized. fp8 rounds each by about 2.7%, in both GEMMs.
W8A8_ERROR = RelativeError(overall=8e-2, worst_row=1.6e-1)


def one_line(error: BaseException) -> str:
    """The root cause, since Triton wraps it in an error for each enclosing function."""
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def as_figure(error: RelativeError) -> float | None:
    """JSON has no NaN."""
    return error.overall if math.isfinite(error.overall) else None


def describe_error(side: str, error: RelativeError) -> str:
    return f"{side} has relative error {error.overall:.2g}, and {error.worst_row:.2g} on its worst row"


@dataclass
class Cell:
    """One shape, routing and token count: timed, or failed with the reason. Errors are relative L2."""

    shape: str
    routing: str
    tokens: int
    format: str = PLAIN
    ours_us: float | None = None
    stock_us: float | None = None
    floor_us: float | None = None
    ours_error: float | None = None
    stock_error: float | None = None
    ours_host_us: float | None = None  # to enqueue one call outside a CUDA graph
    stock_host_us: float | None = None
    failure: str | None = None

    @property
    def speedup(self) -> float | None:
        return self.stock_us / self.ours_us if self.stock_us and self.ours_us else None

    @property
    def host_speedup(self) -> float | None:
        return self.stock_host_us / self.ours_host_us if self.stock_host_us and self.ours_host_us else None

    @property
    def error_ratio(self) -> float | None:
        return self.ours_error / self.stock_error if self.ours_error and self.stock_error else None

    @property
    def group(self) -> str:
        """Cells are summed up by routing and by the width of their weights."""
        if self.format == PACKED:
            return f"{self.routing} 12-bit"
        quantization = QUANTIZATIONS.get(self.format)
        return f"{self.routing} {quantization.bits}-bit" if quantization else self.routing

    def judge(self, ours: RelativeError, stock: RelativeError) -> None:
        """Record both errors, and fail the cell if either is past its bound."""
        self.ours_error, self.stock_error = as_figure(ours), as_figure(stock)
        our_bound, stock_bound = PROMISED_ERROR, STOCK_ERROR
        if quantization := QUANTIZATIONS.get(self.format):
            our_bound = stock_bound = W8A8_ERROR if quantization.quantize_inputs else STOCK_ERROR
        wrong = [
            describe_error(name, error)
            for name, error, bound in (("ours", ours, our_bound), ("stock", stock, stock_bound))
            if not error.within(bound)
        ]
        if wrong:
            self.failure = f"wrong result at {self.tokens} tokens, {self.routing}: {'; '.join(wrong)}"


@dataclass(frozen=True)
class Side:
    """One layer of ours or of stock's. The workspace is that of the largest token count."""

    kernels: str
    weight_bytes: int
    workspace_bytes: int


@dataclass
class ShapeResult:
    job: Job
    sides: dict[str, Side] = field(default_factory=dict)  # "ours" and "stock"
    cells: list[Cell] = field(default_factory=list)
    log: Path | None = None  # kept when a cell fails

    def fail_the_rest(self, reason: str) -> None:
        done = {(cell.routing, cell.tokens) for cell in self.cells}
        missing = (key for key in self.job.cells if key not in done)
        self.cells += [Cell(self.job.name, *key, self.job.format, failure=reason) for key in missing]
        self.cells.sort(key=lambda cell: self.job.cells.index((cell.routing, cell.tokens)))


@dataclass(frozen=True)
class Summary:
    """Speed-ups over stock, for the timed cells of one group."""

    cells: int
    failed: int
    geometric_mean: float
    worst: float
    worst_shape: str
    worst_tokens: int
    worst_error_ratio: float | None  # our error over stock's


def summarize(cells: list[Cell]) -> dict[str, Summary]:
    summaries = {}
    for group in dict.fromkeys(cell.group for cell in cells if cell.speedup):
        chosen = [cell for cell in cells if cell.group == group]
        timed = [(cell.speedup, cell.shape, cell.tokens) for cell in chosen if cell.speedup]
        mean = geometric_mean(speedup for speedup, _, _ in timed)
        ratio = max((cell.error_ratio for cell in chosen if cell.speedup and cell.error_ratio), default=None)
        summaries[group] = Summary(len(timed), len(chosen) - len(timed), mean, *min(timed), ratio)
    return summaries


@dataclass(frozen=True)
class HostSummary:
    """Speed-ups over stock in host time, for all timed cells."""

    geometric_mean: float
    worst: float
    worst_shape: str
    worst_tokens: int


def summarize_host(cells: list[Cell]) -> HostSummary | None:
    timed = [(cell.host_speedup, cell.shape, cell.tokens) for cell in cells if cell.host_speedup]
    return HostSummary(geometric_mean(speedup for speedup, _, _ in timed), *min(timed)) if timed else None


def _worst(summary: Summary | HostSummary) -> str:
    return f"worst {summary.worst:.3f}x, {summary.worst_shape} at {summary.worst_tokens:,} tokens"


@dataclass(frozen=True)
class Report:
    environment: dict[str, str]
    shapes: list[ShapeResult]

    @property
    def cells(self) -> list[Cell]:
        return [cell for shape in self.shapes for cell in shape.cells]

    @property
    def failures(self) -> list[str]:
        return [
            f"{shape.job.name}: {failure}" + (f" (log: {shape.log})" if shape.log else "")
            for shape in self.shapes
            for failure in dict.fromkeys(cell.failure for cell in shape.cells if cell.failure)
        ]

    def as_json(self) -> dict[str, Any]:
        return {
            "environment": self.environment,
            "shapes": {
                shape.job.name: asdict(shape.job.shape)
                | {"format": shape.job.format}
                | {name: asdict(side) for name, side in shape.sides.items()}
                for shape in self.shapes
            },
            "cells": [
                asdict(cell) | {name: getattr(cell, name) for name in ("speedup", "host_speedup", "error_ratio")}
                for cell in self.cells
            ],
            "summary": {group: asdict(summary) for group, summary in summarize(self.cells).items()},
            "host_summary": asdict(host) if (host := summarize_host(self.cells)) else None,
        }

    def show(self, console: Console) -> None:
        show_environment(console, self.environment)
        times = new_table(["shape", "routing"], ["tokens", "ours us", "stock us", "floor us", "speed-up"])
        for shape in self.shapes:
            for cell in shape.cells:
                figures = time_figures(cell.speedup, cell.ours_us, cell.stock_us, cell.floor_us)
                style = row_style(cell.speedup)
                times.add_row(Text(cell.shape), cell.routing, f"{cell.tokens:,}", *figures, style=style)
            times.add_section()
        memory = new_table(["shape", "side", "kernels"], ["weights MiB", "workspace MiB", "largest error"])
        for shape in self.shapes:
            for name, side in shape.sides.items():
                sizes = (f"{size / 2**20:,.1f}" for size in (side.weight_bytes, side.workspace_bytes))
                errors = [error for cell in shape.cells if (error := getattr(cell, f"{name}_error")) is not None]
                memory.add_row(
                    Text(shape.job.name), name, Text(side.kernels), *sizes, f"{max(errors):.4f}" if errors else "-"
                )
        console.print(times, memory)
        for group, summary in summarize(self.cells).items():
            failed = f" ({summary.failed} more failed)" if summary.failed else ""
            line = (
                f"{group}: geometric mean {summary.geometric_mean:.3f}x stock over {summary.cells} cells{failed}; "
                f"{_worst(summary)}"
            )
            if summary.worst_error_ratio:
                line += f"; error at most {summary.worst_error_ratio:.2f}x stock's"
            console.print(Text(line), soft_wrap=True)
        if host := summarize_host(self.cells):
            line = f"host time of an eager call: geometric mean {host.geometric_mean:.3f}x as fast as stock"
            console.print(Text(f"{line}; {_worst(host)}"), soft_wrap=True)
