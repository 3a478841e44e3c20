"""The command line of `ck-moe check`."""

import contextlib
import json
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import Console

from vllm_ck_moe.console import FOLDER_OR_NAME, NO_VERDICT, AsJson, fail, plain_console


def check(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"{FOLDER_OR_NAME} No weights are fetched.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGUMENTS]", help="Further arguments for vllm serve.")
    ] = None,
    tp: Annotated[int | None, typer.Option(min=1, metavar="N", help="The tensor-parallel size.")] = None,
    ep: Annotated[bool, typer.Option("--ep", help="Expert parallelism: each rank holds whole experts.")] = False,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Such as H200, A100 or sm90x132. Default: this machine's, or else an H100."),
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show vLLM's log, and where a build failed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say which MoE layers the plugin would take, why not the others, and which tile table applies.

    It needs no GPU. The exit status is 0 if every MoE layer is taken, 1 if not, and 2 if there is no verdict.
    """
    from vllm_ck_moe.check.run import check_model

    if model.startswith("-"):
        fail(f"name the model first, before {model}", status=NO_VERDICT)
    arguments = [*(arguments or []), *(["--enable-expert-parallel"] if ep else [])]
    try:
        with contextlib.nullcontext() if verbose else _quietly(), contextlib.redirect_stdout(sys.stderr):
            verdict = check_model(model, tp, gpu, arguments)
    except (ValueError, OSError) as error:
        if verbose:
            traceback.print_exc()
        fail(str(error), status=NO_VERDICT)
    if as_json:
        typer.echo(json.dumps(verdict.as_json(), indent=1))
    else:
        verdict.show(plain_console())
    if not verdict.ok:
        fail(*filter(None, [verdict.fault]))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logging.disable()
    try:
        with Console(stderr=True).status("Building the model with vLLM"), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
