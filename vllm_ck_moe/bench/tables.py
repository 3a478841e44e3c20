"""How the reports look in a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def environment_line(environment: dict[str, str]) -> str:
    return ", ".join(f"{key} {value}" for key, value in environment.items())


def show_environment(console: Console, environment: dict[str, str]) -> None:
    console.print(Text(environment_line(environment)), soft_wrap=True)


def new_table(words: list[str], figures: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in words:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(heading.replace(" ", "\n"), justify="right", no_wrap=True)
    return table


def time_figures(speedup: float | None, *times_us: float | None) -> list[str]:
    """Each time, then the speed-up."""
    return [*("-" if us is None else f"{us:,.1f}" for us in times_us), f"{speedup:.2f}x" if speedup else "failed"]


def row_style(speedup: float | None) -> str | None:
    return None if (speedup or 0) >= 1 else "red"
