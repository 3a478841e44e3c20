"""A run's speed-ups as a picture, with one panel for each layer."""

import math
import textwrap
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, StrMethodFormatter

from vllm_ck_moe.bench.results import Cell
from vllm_ck_moe.bench.tables import environment_line

_SUFFIXES = (".svg", ".png", ".pdf")
_COLUMNS = 4
_PANEL_INCHES = 2.7, 1.9
_MOST_TICKS = 8
_TITLE_CHARACTERS = 30
_COLOURS = {"uniform": "tab:blue", "skewed": "tab:orange"}
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
    "text.parse_math": False,  # A folder's name may hold dollar signs.
}


def check(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--chart takes a file that ends in {', '.join(_SUFFIXES)}, not {path.name!r}")


def save(cells: list[Cell], environment: dict[str, str], path: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        draw(cells, environment).savefig(path, dpi=150)


def draw(cells: list[Cell], environment: dict[str, str]) -> Figure:
    names = list(dict.fromkeys(cell.shape for cell in cells))
    columns, rows = min(_COLUMNS, len(names)), math.ceil(len(names) / _COLUMNS)
    width, height = _PANEL_INCHES
    figure = Figure((max(3, columns) * width, rows * height + 1), layout="constrained")
    # One scale for all, set by what was reached. The floor's line may leave it.
    speedups = [1.0, *(cell.speedup for cell in cells if cell.speedup)]
    limits = 0.8 * min(speedups), 1.1 * max(speedups)
    for number, name in enumerate(names, 1):
        panel = figure.add_subplot(rows, columns, number, ylim=limits)
        _draw_layer(panel, [cell for cell in cells if cell.shape == name])
    lines = {line.get_label(): line for panel in figure.axes for line in panel.get_legend_handles_labels()[0]}
    figure.legend(handles=list(lines.values()), loc="outside lower center", ncols=min(4, len(lines)), frameon=False)
    setup = environment_line(environment)
    figure.suptitle(f"Speed-up of one MoE layer over stock vLLM, by tokens in the batch\n{setup}", fontsize=10)
    return figure


def _draw_layer(panel: Axes, cells: list[Cell]) -> None:
    panel.axhline(1, color="black", linewidth=0.8, label="stock")
    for routing in dict.fromkeys(cell.routing for cell in cells):
        chosen = [cell for cell in cells if cell.routing == routing]
        tokens, colour = [cell.tokens for cell in chosen], _COLOURS[routing]
        # NaN leaves a gap at a failed cell.
        reached = [cell.speedup or math.nan for cell in chosen]
        possible = [(cell.stock_us or math.nan) / (cell.floor_us or math.nan) for cell in chosen]
        panel.plot(tokens, reached, "o-", color=colour, markersize=3, label=f"ck-moe, {routing} routing")
        panel.plot(tokens, possible, ":", color=colour, linewidth=1, label=f"at the hardware's floor, {routing}")
    timed = [(cell.tokens, cell.speedup) for cell in cells if cell.speedup]
    if losing := [(tokens, speedup) for tokens, speedup in timed if speedup < 1]:
        panel.plot(*zip(*losing, strict=True), "v", color="tab:red", markersize=5, label="slower than stock")

    notes = [f"mean {geometric_mean(speedup for _, speedup in timed):.2f}x"] if timed else []
    notes += [f"{len(cells) - len(timed)} failed"] if len(timed) < len(cells) else []
    panel.set_title(f"{textwrap.fill(cells[0].shape, _TITLE_CHARACTERS)}\n{', '.join(notes)}", fontsize=9)
    counts = sorted({cell.tokens for cell in cells})
    ticks = counts[:: math.ceil(len(counts) / _MOST_TICKS)]
    panel.set(xscale="log", xlim=(counts[0] / 1.5, counts[-1] * 1.5))
    panel.set_xticks(ticks, [str(count) if count % 1024 else f"{count // 1024}k" for count in ticks])
    panel.xaxis.set_minor_locator(NullLocator())
    panel.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5]))
    panel.yaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    panel.grid(axis="y", alpha=0.3)
