"""What the `ck-moe` commands share: options, how they print, and how they end."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.progress import Progress, ProgressColumn

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the tables.")]
FOLDER_OR_NAME = "A folder or a Hugging Face name."
NO_VERDICT = 2  # as an exit status; 1 is a verdict against
_UNFOLDED = 10_000  # columns, so that in a pipe or a log each name stays whole


def plain_console() -> Console:
    """For text that names the user's files and tensors, which may hold brackets."""
    width = None if sys.stdout.isatty() else _UNFOLDED
    return Console(markup=False, emoji=False, highlight=False, width=width)


def progress_bar(*columns: str | ProgressColumn) -> Progress:
    """On stderr, and only where that is a terminal."""
    console = Console(stderr=True)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def warn(reason: str) -> None:
    typer.echo(f"ck-moe: {reason}", err=True)


def fail(*reasons: str, status: int = 1) -> NoReturn:
    for reason in reasons:
        warn(reason)
    raise typer.Exit(status)


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Unwind as for Ctrl-C, so that a command's processes and temporary files are gone by the time that it is."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
