"""What the `ck-moe` commands share: options, and how they print."""

from typing import Annotated, NoReturn

import typer
from rich.console import Console

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the tables.")]
FOLDER_OR_NAME = "A folder or a Hugging Face name."


def plain_console() -> Console:
    """For text that names the user's files and tensors, which may hold brackets."""
    return Console(markup=False, emoji=False, highlight=False)


def warn(reason: str) -> None:
    typer.echo(f"ck-moe: {reason}", err=True)


def fail(*reasons: str, status: int = 1) -> NoReturn:
    for reason in reasons:
        warn(reason)
    raise typer.Exit(status)
