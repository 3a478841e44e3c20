"""The command line of `ck-moe tune`."""

import contextlib
import functools
import json
import os
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_ck_moe import settings
from vllm_ck_moe.bench.shapes import FORMATS, NAMED_SHAPES, PLAIN, Job, check_name, find_shape, token_counts
from vllm_ck_moe.console import AsJson, fail, plain_console
from vllm_ck_moe.tune import forks
from vllm_ck_moe.tune.builder import building

if TYPE_CHECKING:
    from vllm_ck_moe.bench.target import Target

_FORMATS = [name for name in FORMATS if name not in ("auto", "grid")]
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
_PROCESSES = max(1, min(32, len(os.sched_getaffinity(0)) - 1))


def tune(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help=f"A folder, a Hugging Face name or a named shape: {', '.join(NAMED_SHAPES)}."
        ),
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGUMENTS]", help="Further arguments for vllm serve.")
    ] = None,
    tp: Annotated[int | None, typer.Option(min=1, metavar="N", help="The tensor-parallel size.")] = None,
    ep: Annotated[bool, typer.Option("--ep", help="Expert parallelism: each rank holds whole experts.")] = False,
    budget: Annotated[str, typer.Option(metavar="TIME", help="For the whole run, such as 90s, 2m or 1h.")] = "2m",
    tokens: Annotated[
        str | None, typer.Option(help="Tune only the rows for these token counts, separated by commas.")
    ] = None,
    format: Annotated[str | None, typer.Option(help=f"Of a named shape's weights: {', '.join(_FORMATS)}.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Processes that compile.")] = _PROCESSES,
    as_json: AsJson = False,
) -> None:
    """Find the fastest tiles for a model's MoE layers on this GPU, and save them where the plugin looks.

    That is the folder that VLLM_CK_MOE_CONFIGS names, or else ~/.config/ck-moe. No weights are fetched. It saves as it
    goes, and a second run carries on.
    """
    start = time.monotonic()
    try:
        deadline, counts = start + _seconds(budget), None if tokens is None else token_counts(tokens)
        with _target_finder(model, tp, ep, format, arguments or []) as find_targets:
            forks.context()  # Its imports overlap with these.
            from vllm_ck_moe.bench.command import check_machine
            from vllm_ck_moe.tune import report, run

            check_machine("tune", needs_vllm=None if model in NAMED_SHAPES else "tuning a model")
            searches = run.tune(find_targets, counts, deadline, jobs)
    except (ValueError, OSError) as error:
        fail(str(error))
    if as_json:
        typer.echo(json.dumps({"tables": list(map(report.as_json, searches))}, indent=1))
    else:
        for search in searches:
            report.show(search, plain_console())


def _seconds(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) *([smh]?)", text.strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"--budget takes a time such as 90s, 2m or 1h, not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]


def _target_finder(
    model: str, tp: int | None, ep: bool, format: str | None, arguments: list[str]
) -> contextlib.AbstractContextManager[Callable[[], list["Target"]]]:
    """Mistakes show now. The slow part comes later, while the tuner's processes start."""
    if model.startswith("-"):
        raise ValueError(f"name the model first, before {model}")
    check_name(model)
    settings.check_environment()
    if model not in NAMED_SHAPES:
        if format is not None:
            raise ValueError(
                "--format is for named shapes. A model is tuned as it is served: "
                "set VLLM_CK_MOE_PACK=1, or give vLLM's arguments after --"
            )
        return building(model, tp, [*arguments, *(["--enable-expert-parallel"] if ep else [])])
    if ep:
        raise ValueError(f"{model} is a named shape, which does not go with --ep")
    if arguments:
        raise ValueError(f"{arguments[0]} is no option of tune, and a named shape takes none of vLLM's")
    if format not in (None, *_FORMATS):
        raise ValueError(f"--format takes {', '.join(_FORMATS)}, not {format!r}")
    job = Job(model, find_shape(model, tp or 1), format=format or PLAIN)
    return contextlib.nullcontext(functools.partial(_named_targets, job))


def _named_targets(job: Job) -> list["Target"]:
    import torch

    from ck_moe.launch import describe
    from vllm_ck_moe.bench.target import Target

    return [Target.of_job(job, describe(torch.device("cuda", 0)))]
