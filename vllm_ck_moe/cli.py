"""The `ck-moe` command line. torch and vLLM are imported only once a command runs, so that --help is quick."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

import ck_moe_weights
from vllm_ck_moe import convert_commands
from vllm_ck_moe.bench.ops.catalog import OPS, find_jobs
from vllm_ck_moe.bench.shapes import (
    FORMATS,
    GRID_SHAPES,
    GRID_TOKENS,
    NAMED_SHAPES,
    PLAIN,
    QUANTIZED_GRID,
    SKEWS,
    Job,
    find_formats,
    find_shape,
    token_counts,
)
from vllm_ck_moe.check.command import check
from vllm_ck_moe.compare.command import compare
from vllm_ck_moe.console import FOLDER_OR_NAME, AsJson, fail, warn
from vllm_ck_moe.tune.command import tune

if TYPE_CHECKING:
    from vllm_ck_moe.bench.ops.results import OpReport
    from vllm_ck_moe.bench.results import Report

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

Destination = Annotated[Path, typer.Argument(metavar="DST", help="A folder that does not exist yet.")]
_LAYER_OPTIONS = ("tp", "tokens", "format", "dtype", "routing", "stock_backend", "chart")


class DType(StrEnum):
    bf16 = "bf16"
    fp16 = "fp16"


class RoutingChoice(StrEnum):
    uniform = "uniform"
    skewed = "skewed"
    both = "both"


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"vllm-ck-moe {metadata.version('vllm-ck-moe')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Tools for the vllm-ck-moe plugin."""


_passing_on = partial(app.command, context_settings={"ignore_unknown_options": True})  # to vllm serve
_passing_on(short_help="Say which layers the plugin would take.")(check)
_passing_on(short_help="Find the fastest tiles for a model on this GPU.")(tune)
app.command(short_help="Check that a model answers as it does on stock vLLM.")(compare)


@app.command(short_help="Time our layer or a library op beside its peer.")
def bench(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help=f"Folders, Hugging Face names or named shapes: {', '.join(NAMED_SHAPES)}. Default: the first four.",
            show_default=False,
        ),
    ] = None,
    tp: Annotated[int, typer.Option(min=1, help="Time one rank's share of this many tensor-parallel ranks.")] = 1,
    tokens: Annotated[str, typer.Option(help="Token counts, separated by commas.")] = ",".join(map(str, GRID_TOKENS)),
    format: Annotated[
        str,
        typer.Option(
            help=f"Of the weights, separated by commas: {', '.join(FORMATS)}. "
            "auto is a model's own, and grid the quantized formats in which each named shape is usually served."
        ),
    ] = "auto",
    dtype: Annotated[DType, typer.Option(help="Of the activations, and of 16-bit weights.")] = DType.bf16,
    routing: Annotated[RoutingChoice, typer.Option(help="How evenly tokens pick experts.")] = RoutingChoice.uniform,
    stock_backend: Annotated[str, typer.Option(help="vLLM's --moe-backend, for the stock side.")] = "auto",
    op: Annotated[
        str | None,
        typer.Option(help=f"Time library ops in place of the layer, separated by commas: all, {', '.join(OPS)}."),
    ] = None,
    match: Annotated[str, typer.Option(help="With --op, only the shapes with this text in their name.")] = "",
    jobs: Annotated[int, typer.Option(min=1, help="The most processes that prepare at once.")] = os.cpu_count() or 1,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds that a process may take to prepare, or to time.")] = 900,
    as_json: AsJson = False,
    output: Annotated[Path | None, typer.Option(help="Also write the JSON to this file.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Also draw the speed-ups in this .svg, .png or .pdf file.")] = None,
) -> None:
    """Time our MoE layer or a library op beside its peer and the hardware's floor, after checking both results."""
    if op is not None:
        changed = [
            each.opts[0]
            for each in context.command.params
            if each.name in _LAYER_OPTIONS and context.params[each.name] != each.default
        ]
        if unused := [*(models or ()), *changed]:
            fail(f"--op has shapes of its own, and does not go with {unused[0]}")
        _publish(_bench_ops(op, match, jobs, timeout, output), as_json, output)
        return
    with _before_the_run(output, chart):
        if match:
            raise ValueError("--match needs --op")
        counts = token_counts(tokens)
        routings = tuple(SKEWS) if routing is RoutingChoice.both else (routing.value,)
        torch_dtype = "bfloat16" if dtype is DType.bf16 else "float16"
        asked = [word.strip() for word in format.split(",")]
        work = []
        for name in dict.fromkeys(models or (QUANTIZED_GRID if "grid" in asked else GRID_SHAPES)):
            shape, share = find_shape(name, tp), name if tp == 1 else f"{name}-tp{tp}"
            for each in find_formats(name, asked, warn):
                label = share if each == PLAIN else f"{share}:{each}"
                work.append(Job(label, shape, torch_dtype, counts, routings, stock_backend, each))

        from vllm_ck_moe.bench import command

        draw = _chart_drawer(chart) if chart else None
        command.check(work)
    report = command.run(work, jobs, timeout)
    try:
        _publish(report, as_json, output)
    finally:  # Last, so that a fault here cannot cost the figures; and after failed cells too.
        if draw:
            draw(report)


@app.command()
def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help=FOLDER_OR_NAME)],
    destination: Destination,
    pack: Annotated[bool, typer.Option("--pack", help="Store bfloat16 experts in 12 bits.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check SRC and show the disk needed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Shuffle a checkpoint's experts offline. If it is interrupted, run it again to carry on."""
    report = _attempt("Converting", partial(ck_moe_weights.convert, source, destination, pack, dry_run))
    outcome = f"Wrote {destination}, which loads only with the plugin."
    if dry_run:
        fits = (report.destination_bytes or 0) <= (report.free_bytes or 0)
        outcome = "Dry run: nothing was written." + ("" if fits else " The disk has too little room.")
    convert_commands.show(report, outcome, as_json)


@app.command(short_help="Give back the source of a converted checkpoint.")
def revert(
    source: Annotated[str, typer.Argument(metavar="SRC", help=FOLDER_OR_NAME)],
    destination: Destination,
    as_json: AsJson = False,
) -> None:
    """Give back the checkpoint that SRC was converted from, byte for byte."""
    report = _attempt("Reverting", partial(ck_moe_weights.revert, source, destination))
    convert_commands.show(report, f"Wrote {destination}, an ordinary checkpoint.", as_json)


@app.command()
def verify(
    converted: Annotated[str, typer.Argument(metavar="CONVERTED", help=FOLDER_OR_NAME)],
    against: Annotated[str, typer.Option(metavar="SRC", help=f"The original. {FOLDER_OR_NAME}")],
    as_json: AsJson = False,
) -> None:
    """Check every byte of a converted checkpoint against its source."""
    report = _attempt("Verifying", partial(ck_moe_weights.verify, converted, against))
    convert_commands.show(report, f"{converted} matches {against}.", as_json)


def _bench_ops(asked: str, match: str, jobs: int, timeout: int, output: Path | None) -> "OpReport":
    with _before_the_run(output):
        work = find_jobs(asked, match, jobs)

        from vllm_ck_moe.bench.ops import command

        command.check(work)
    return command.run(work, jobs, timeout, partial(_save, output))


def _chart_drawer(path: Path) -> Callable[["Report"], None]:
    if find_spec("matplotlib") is None:
        raise ValueError("--chart needs matplotlib; install this package with its `chart` extra")
    from vllm_ck_moe.bench import chart

    chart.check(path)
    return lambda report: chart.save(report.cells, report.environment, path)


@contextmanager
def _before_the_run(*outputs: Path | None) -> Iterator[None]:
    try:
        yield
        for output in filter(None, outputs):
            output.open("a").close()  # Fail now, not after the run.
    except (ValueError, OSError) as error:
        fail(str(error))


def _save(output: Path | None, report: "Report | OpReport") -> None:
    if output:
        output.write_text(json.dumps(report.as_json(), indent=1) + "\n")


def _publish(report: "Report | OpReport", as_json: bool, output: Path | None) -> None:
    _save(output, report)
    if as_json:
        typer.echo(json.dumps(report.as_json(), indent=1))
    else:
        report.show(Console())
    if report.failures:
        fail(*report.failures)


def _attempt(verb: str, work: Callable[..., ck_moe_weights.Report]) -> ck_moe_weights.Report:
    try:
        return convert_commands.run(verb, work)
    except ValueError as error:
        fail(str(error))
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
