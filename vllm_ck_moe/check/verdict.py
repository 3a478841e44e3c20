"""What `check` found, as tables for people and as JSON."""

import itertools
import re
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Column, Table

from vllm_ck_moe.check.gpus import Gpu

if TYPE_CHECKING:
    from vllm_ck_moe.report import LayerReport

_SOURCES = {"named": "", "found": ", found on this machine", "assumed": ", assumed, as no GPU was found"}
_NUMBERED = re.compile(r"(.*\.)([0-9]+)(\..*)")


@dataclass(frozen=True)
class Ranks:
    tensor: int
    data: int
    expert_parallel: bool

    def __str__(self) -> str:
        kinds = {f"TP {self.tensor}": True, f"DP {self.data}": self.data > 1, "expert parallel": self.expert_parallel}
        several = "; sizes are the first rank's" if self.tensor * self.data > 1 else ""
        return ", ".join(kind for kind, applies in kinds.items() if applies) + several


@dataclass
class Verdict:
    model: str
    architecture: str
    gpu: Gpu
    ranks: Ranks
    settings: dict[str, str]
    summary: str = ""  # as the server will log it
    groups: dict["LayerReport", list[str]] = field(default_factory=dict)
    fault: str | None = None  # why the server would stop, or load the experts wrongly
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return bool(self.groups) and all(report.experts for report in self.groups) and not self.fault

    def as_json(self) -> dict[str, Any]:
        groups = [{"layers": names} | asdict(report) for report, names in self.groups.items()]
        records = {"gpu": asdict(self.gpu), "ranks": asdict(self.ranks), "groups": groups}
        return {"ok": self.ok} | vars(self) | records

    def show(self, console: Console) -> None:
        gpu = self.gpu
        setup: dict[str, str | None] = {
            "Model": f"{self.model} ({self.architecture})",
            "GPU": f"{gpu.name} ({gpu.arch}x{gpu.processors}){_SOURCES[gpu.source]}",
            "Ranks": str(self.ranks),
            "Settings": " ".join(f"{name}={value}" for name, value in self.settings.items() if value),
        }
        for rows in (setup, *itertools.starmap(_group_rows, self.groups.items())):
            table = Table(Column(min_width=8), Column(overflow="fold"), box=None, show_header=False, pad_edge=False)
            for label, text in rows.items():
                if text:
                    table.add_row(label, text)
            console.print(table, "")
        for line in (*(f"Note: {note}" for note in self.notes), *self.summary.splitlines()[:1]):
            console.print(line, soft_wrap=True)


def _group_rows(report: "LayerReport", names: list[str]) -> dict[str, str | None]:
    tiles = report.kernels
    if report.table_name:
        tiles = f"tuned table {report.table}" if report.table else f"rule of thumb; no table {report.table_name}"
    return {
        "Layers": abridged(names),
        "Verdict": report.placement,
        "Reason": report.refusal,
        "Experts": report.shape,
        "Tiles": tiles,
        "12 bits": report.packing_refusal and f"no: {report.packing_refusal}",
    }


def abridged(names: list[str]) -> str:
    """As in `model.layers.{0-2,5}.mlp.experts`."""
    numbers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        numbers[match[1], match[3]].append(int(match[2]))
    numbered = (f"{start}{_spans(each)}{end}" for (start, end), each in numbers.items())
    return ", ".join([*numbered, *itertools.filterfalse(_NUMBERED.fullmatch, names)])


def _spans(numbers: list[int]) -> str:
    firsts, lasts = (sorted(n for n in numbers if n + step not in numbers) for step in (-1, 1))
    spans = ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return spans if len(numbers) == 1 else f"{{{spans}}}"
