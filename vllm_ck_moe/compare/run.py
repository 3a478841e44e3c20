"""A whole comparison, on servers that are started for it or on those at given URLs."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_ck_moe import settings
from vllm_ck_moe.compare import CompareError
from vllm_ck_moe.compare.client import Client
from vllm_ck_moe.compare.report import Report
from vllm_ck_moe.compare.scoring import Passages, Scored, cut_passages, places, score
from vllm_ck_moe.compare.server import LocalServer
from vllm_ck_moe.compare.verdict import judge, same_kernels
from vllm_ck_moe.console import exiting_on_signals, progress_bar

STOCK, PLUGIN, SECOND_STOCK = "the stock server", "the plugin's server", "the second stock server"
# With these, the server would not answer plain HTTP on the port that it is given.
_REFUSED_ARGUMENT = re.compile(r"--(api.key|uds|ssl.\w+file|headless|grpc)(?==|$)")


@dataclass(frozen=True)
class Job:
    text: str
    most_tokens: int
    api_key: str | None
    timeout: int


def compare_urls(job: Job, model: str | None, stock_url: str, plugin_url: str, floor_url: str | None) -> Report:
    urls = {STOCK: stock_url, PLUGIN: plugin_url} | ({SECOND_STOCK: floor_url} if floor_url else {})
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(Client(name, url, model, job.api_key, job.timeout)) for name, url in urls.items()
        ]
        passages, *others = (cut_passages(client, job.text, job.most_tokens) for client in clients)
        for client, theirs in zip(clients[1:], others, strict=True):
            if theirs != passages:
                raise CompareError(
                    f"{client.label} cuts the text into other tokens than {STOCK} does; "
                    "they need the same tokenizer and --max-model-len"
                )
        stock, plugin, *second = (_score(client, passages) for client in clients)
    if same_kernels(stock, plugin):
        raise CompareError(
            "the two servers agree to the last bit, so they run the same kernels; "
            f"the log of {PLUGIN} should say 'ck-moe runs', and {STOCK} needs VLLM_CK_MOE=off"
        )
    if second and same_kernels(second[0], plugin):
        raise CompareError(f"{SECOND_STOCK} agrees with {PLUGIN} to the last bit; it needs VLLM_CK_MOE=off")
    return Report(judge(stock, plugin, *second), layers=None)


def check_before_starting(model: str, arguments: Sequence[str]) -> None:
    # vLLM would take it for a Hugging Face name, and say so only after its slow start.
    if (model.startswith((".", "/", "~")) or "/" not in model) and not Path(model).exists():
        raise CompareError(f"{model} does not exist, and is no Hugging Face name (owner/model)")
    if importlib.util.find_spec("vllm") is None:
        raise CompareError("vLLM is not installed here; install it, or give --stock-url and --plugin-url")
    for argument in arguments:
        if refused := _REFUSED_ARGUMENT.match(argument):
            raise CompareError(f"leave out {refused[0]}: compare reaches its servers by plain HTTP on loopback")
    try:
        settings.check_environment()
    except ValueError as error:
        raise CompareError(str(error)) from None


def compare_model(job: Job, model: str, arguments: Sequence[str], together: bool, logs: Path) -> Report:
    with exiting_on_signals(), contextlib.ExitStack() as stack:

        def start(name: str, log: str, mode: str, *more: str) -> LocalServer:
            environment = {"VLLM_CK_MOE": mode, "VLLM_API_KEY": job.api_key or ""}
            return stack.enter_context(LocalServer(name, model, [*arguments, *more], environment, logs / log))

        # The plugin's server goes first, as it is the likelier to end the comparison early.
        ours = start(PLUGIN, "plugin.log", "require" if settings.current_mode() == "require" else "auto")
        theirs = start(STOCK, "stock.log", "off") if together else None
        with _serving(job, ours) as client:
            layers = _layers_taken(ours.log)
            passages = cut_passages(client, job.text, job.most_tokens)
            plugin = _score(client, passages)
        with _serving(job, theirs or start(STOCK, "stock.log", "off")) as client:
            stock = _score(client, passages)
        verdict = judge(stock, plugin)
        # A second floor can only raise the first, so a pass needs no third start.
        if not verdict.passed:
            with _serving(job, start(SECOND_STOCK, "second-stock.log", "off", _other_mode(arguments))) as client:
                verdict = judge(stock, plugin, _score(client, passages))
    return Report(verdict, layers)


def _other_mode(arguments: Sequence[str]) -> str:
    """Compiled and eager vLLM compute the same function, and round at different points of every layer."""
    eager = any(argument.replace("_", "-") == "--enforce-eager" for argument in arguments)
    return "--no-enforce-eager" if eager else "--enforce-eager"


def _layers_taken(log: str) -> str:
    if taken := re.search(r"ck-moe runs [1-9]\d* of \d+ MoE layers(, \d+ in 12 bits)?", log):
        return taken[0]
    said = re.search(r"left to vLLM: .*|ck-moe (stays off|runs no MoE layers).*", log)
    reason = said[0] if said else "the model has no MoE layer, or vLLM did not load the plugin (see VLLM_PLUGINS)"
    raise CompareError(f"ck-moe's kernels did not run, so there is nothing to compare: {reason}")


@contextlib.contextmanager
def _serving(job: Job, server: LocalServer) -> Iterator[Client]:
    with progress_bar() as progress:
        progress.add_task(f"Starting {server.name}", total=None)
        server.wait_until_ready(job.timeout)
    with Client(server.name, server.url, server.served_name, job.api_key, job.timeout) as client:
        yield client
    server.stop()


def _score(client: Client, passages: Passages) -> Scored:
    with progress_bar() as progress:
        task = progress.add_task(f"Scoring on {client.name}", total=len(places(passages)))
        return score(client, passages, lambda count: progress.advance(task, count))
