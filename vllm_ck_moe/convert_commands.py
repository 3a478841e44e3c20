"""Running `convert`, `revert` and `verify` for the command line: the progress bar, and the report as tables."""

import json
from collections.abc import Callable
from dataclasses import asdict

from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, TimeRemainingColumn, TransferSpeedColumn
from rich.table import Column, Table

from ck_moe_weights import Report
from vllm_ck_moe.console import plain_console, progress_bar

_FILES_SHOWN = 6


def run(verb: str, work: Callable[..., Report]) -> Report:
    """Call `work` with a `progress` that draws a bar on stderr, once there is something to count."""
    bar = progress_bar(verb, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    task = bar.add_task(verb)

    def progress(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        return work(progress=progress)
    finally:
        if bar.live.is_started:
            bar.stop()


def show(report: Report, outcome: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(report), indent=1))
        return
    console = plain_console()
    if report.matrices:
        table = Table(Column("Expert tensors", overflow="fold"), "Count", "Shape", "Stored as", box=None)
        for kind in report.matrices:
            table.add_row(*(str(kind[key]) for key in ("pattern", "count", "shape", "stored_shape")))
        console.print(table, "")
    table = Table("", Column(overflow="fold"), box=None, show_header=False)
    for label, value in _facts(report).items():
        if value:
            table.add_row(label, value)
    console.print(table, "")
    console.print(outcome, soft_wrap=True)


def _facts(report: Report) -> dict[str, str | None]:
    left_out = ", ".join(report.left_out[:_FILES_SHOWN])
    if len(report.left_out) > _FILES_SHOWN:
        left_out += f" and {len(report.left_out) - _FILES_SHOWN} more"
    sizes = {
        "To download" if report.dry_run else "Downloaded": report.download_bytes,
        "Source": report.source_bytes,
        "Disk needed" if report.dry_run else "Written": report.destination_bytes,
        "Disk free": report.free_bytes if report.dry_run else None,
        "Done by an earlier run": report.resumed_bytes,
    }
    return {
        "Experts": "packed into 12 bits" if report.packed else "shuffled",
        "Tensors": f"{report.tensors:,}" if report.tensors else None,
        **{label: decimal(size, precision=2) if size else None for label, size in sizes.items()},
        "Weights rounded": f"{report.rounded_weights:,}" if report.rounded_weights else None,
        "Second copies left out": left_out,
    }
