"""What the `ck-moe` commands share: options, and how they print."""

from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.progress import Progress, ProgressColumn

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the tables.")]
FOLDER_OR_NAME = "A folder or a Hugging Face name."
NO_VERDICT = 2  # as an exit status; 1 is a verdict against


def plain_console() -> Console:
    """For text that names the user's files and tensors, which may hold brackets."""
    return Console(markup=False, emoji=False, highlight=False)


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
