"""The claims of docs/models.md, which are what the tests expect."""

import itertools
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def table(heading):
    """The first table under a heading: each row by its first cell, and each cell by its column's name."""
    lines = PAGE.read_text().split(f"\n## {heading}\n")[1].splitlines()
    rows = itertools.takewhile(_is_row, itertools.dropwhile(lambda line: not _is_row(line), lines))
    columns, _, *body = ([cell.strip() for cell in row.strip("|").split("|")] for row in rows)
    return {cells[0]: dict(zip(columns, cells, strict=True)) for cells in body}


def _is_row(line):
    return line.startswith("|")


def assert_ran_as_claimed(family, result):
    """Both MoE layers have the table's features, and our kernels ran the part that it names."""
    row = table("Support")[family]
    assert result["inspected"] == [2 * [[row["ck-moe runs"], row["Features in the test"]]]]
    kernel = "fused_moe" if row["ck-moe runs"].endswith("fused") else "fused_experts"
    assert [set(calls) for calls in result["calls"]] == [{kernel}]


def assert_gap_as_claimed(name, column, gap, heading="Accuracy"):
    """Rounding differs between machines, so a figure has to be right only to a factor."""
    print(f"{name}, {column}: {gap:.2g}")
    claimed = float(table(heading)[name][column])
    assert claimed / 4 <= gap <= 4 * claimed, f"{PAGE.name} says {claimed}"
