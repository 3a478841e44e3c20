"""The command line of `ck-moe compare`."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from vllm_ck_moe.compare import CompareError
from vllm_ck_moe.console import FOLDER_OR_NAME, NO_VERDICT, AsJson, fail, plain_console

BUILT_IN_TEXT = Path(__file__).with_name("text.txt")


def compare(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help=f"{FOLDER_OR_NAME} With URLs, the served name, if there are several."),
    ] = None,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGUMENTS]", help="Further arguments for vllm serve.")
    ] = None,
    stock_url: Annotated[str | None, typer.Option(metavar="URL", help="A running server without the plugin.")] = None,
    plugin_url: Annotated[str | None, typer.Option(metavar="URL", help="A running server with the plugin.")] = None,
    floor_url: Annotated[
        str | None, typer.Option(metavar="URL", help="A second stock server, eager or on another back end.")
    ] = None,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="UTF-8 text in place of the built-in one.")] = None,
    tokens: Annotated[int, typer.Option(min=64, help="The most tokens to score.")] = 2048,
    together: Annotated[bool, typer.Option("--together", help="Start both servers at once, if both fit.")] = False,
    logs: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the servers' logs in this folder.")] = None,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds that a server may take to start, or to answer.")] = 1800,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="VLLM_API_KEY", help="For the servers. Prefer the variable.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score a text on vLLM with and without the plugin, and check that they differ by no more than noise.

    The exit status is 0 if so, 1 if not, and 2 if there is no verdict.
    """
    from vllm_ck_moe.compare import run

    try:
        job = run.Job(_read(text or BUILT_IN_TEXT), tokens, _checked_key(api_key), timeout)
        if stock_url is None and plugin_url is None and floor_url is None:
            if not model or model.startswith(("-", "http://", "https://")):
                raise CompareError("name a model, or give running servers as --stock-url and --plugin-url")
            run.check_before_starting(model, arguments or [])
            with _log_folder(logs) as folder:
                report = run.compare_model(job, model, arguments or [], together, folder)
        elif stock_url is None or plugin_url is None:
            raise CompareError("running servers need both --stock-url and --plugin-url")
        elif arguments or together or logs:
            raise CompareError("with URLs no server is started, so leave out --together, --logs and vllm's arguments")
        else:
            report = run.compare_urls(job, model, stock_url, plugin_url, floor_url)
    except (CompareError, OSError) as error:
        fail(str(error), status=NO_VERDICT)
    if as_json:
        typer.echo(json.dumps(report.as_json(), indent=1))
    else:
        report.show(plain_console())
    if report.failure:
        fail(report.failure)


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CompareError(f"cannot read --text {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise CompareError(f"{path} is not UTF-8 text, at byte {error.start}; save it as UTF-8") from None
    if not text.strip():
        raise CompareError(f"{path} holds no text")
    return text


def _checked_key(api_key: str | None) -> str | None:
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise CompareError("the API key holds a character that is not printable ASCII")
    return key or None


@contextlib.contextmanager
def _log_folder(asked: Path | None) -> Iterator[Path]:
    """One that was not asked for stays only if an error points to it."""
    folder, keep = asked or Path(tempfile.mkdtemp(prefix="ck-moe-compare-")), asked is not None
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    except CompareError as error:
        keep = True
        raise CompareError(f"{error} (logs in {folder})") from None
    finally:
        if not keep:
            shutil.rmtree(folder)
