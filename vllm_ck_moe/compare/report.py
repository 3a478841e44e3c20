"""A comparison's result, as a table or as JSON."""

from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from vllm_ck_moe.compare.verdict import FLOORS_ALLOWED, Gap, Verdict


@dataclass(frozen=True)
class Report:
    verdict: Verdict
    layers: str | None  # the heading of the plugin's start-up summary, where its log could be read

    def as_json(self) -> dict[str, Any]:
        return self.verdict.as_json() | {"layers": self.layers}

    def show(self, console: Console) -> None:
        phases = self.verdict.phases
        figures = "Mean gap", "p99", "Worst", "Top-1", "Perplexity", "Stock's"
        table = Table("Against stock", *(Column(name, justify="right") for name in figures), box=None)
        for name, phase in phases.items():
            table.add_row(f"ck-moe, {name}", *_cells(phase.plugin))
        table.add_row("Stock, other batching", *_cells(phases["decode"].batching))
        for name, phase in phases.items():
            if phase.second_stock:
                table.add_row(f"Second stock, {name}", *_cells(phase.second_stock))
        console.print(self.layers or "Which layers ck-moe runs is in the log of the plugin's server.", "")
        console.print(f"{self.verdict.tokens:,} tokens scored; gaps are in log-probability.\n")
        console.print(table, "")
        for name, phase in phases.items():
            console.print(f"In {name} the mean gap is {phase.ratio:.2f} times the noise floor of {phase.floor:.4f}.")
        if self.verdict.passed:
            console.print(f"Passed: the limit is {FLOORS_ALLOWED} times.")

    @property
    def failure(self) -> str | None:
        failed = {name: phase for name, phase in self.verdict.phases.items() if not phase.passed}
        if not failed:
            return None
        reason = f"failed: in {' and '.join(failed)}, the mean gap is over {FLOORS_ALLOWED} times the noise floor"
        if not any(phase.second_stock for phase in failed.values()):
            reason += "; other batching alone can be too low a floor, above all in 8 bits, so confirm with --floor-url"
        return reason


def _cells(gap: Gap) -> list[str]:
    gaps = [f"{value:.4f}" for value in (gap.mean, gap.p99, gap.worst)]
    return [*gaps, f"{gap.top1_agreement:.1%}", f"{gap.perplexity:#.5g}", f"{gap.stock_perplexity:#.5g}"]
