"""From a model's name to its tuned tables."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version

import triton
from rich.progress import BarColumn

from ck_moe import tables
from vllm_ck_moe.bench.command import environment
from vllm_ck_moe.bench.target import Target
from vllm_ck_moe.console import exiting_on_signals, progress_bar
from vllm_ck_moe.tune.compiler import Compiler
from vllm_ck_moe.tune.referee import Referee
from vllm_ck_moe.tune.search import Search
from vllm_ck_moe.tune.standings import Standings

_CLOSING_SECONDS = 3.0  # for the last trial, and for the processes to end


def tune(
    find_targets: Callable[[], list[Target]], tokens: Sequence[int] | None, deadline: float, processes: int
) -> list[Search]:
    """The targets share the time equally. Raises ValueError or OSError with the cause."""
    tables.own_folder().mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=tables.own_folder()).close()  # Fail now, not after the first trial.
    deadline -= _CLOSING_SECONDS
    with (
        exiting_on_signals(),
        _passing_kernel_cache(),
        contextlib.closing(Compiler(processes)) as compiler,
        contextlib.closing(Referee()) as referee,
        _clock(deadline) as tick,
    ):
        setup, targets, searches = environment(release=version("vllm-ck-moe")), find_targets(), []
        for done, target in enumerate(targets):
            standings = Standings(target.problem, setup)
            counts = sorted(set(map(standings.bucket_of, tokens or standings.by_tokens)))
            searches.append(search := Search(target, counts, standings, compiler, referee))
            now = time.monotonic()
            search.run(now + (deadline - now) / (len(targets) - done), tick)
            if not search.trials and not all(standings.by_tokens[count].finished for count in counts):
                raise ValueError(f"the budget ended before a plan for {standings.path.name} was timed; raise --budget")
    return searches


@contextlib.contextmanager
def _passing_kernel_cache() -> Iterator[None]:
    """The losers' kernels would leave hundreds of megabytes in the user's cache."""
    with (
        tempfile.TemporaryDirectory(prefix="ck-moe-tune-", ignore_cleanup_errors=True) as folder,
        triton.knobs.cache.scope(),
        triton.knobs.compilation.scope(),
    ):
        triton.knobs.cache.dir = folder  # Triton exports it, for the processes that start.
        triton.knobs.compilation.store_binary_only = True  # Loading a kernel reads every stage that was stored.
        yield


@contextlib.contextmanager
def _clock(deadline: float) -> Iterator[Callable[[], None]]:
    start = time.monotonic()
    with progress_bar("Tuning", BarColumn(), "{task.remaining:.0f} s left") as progress:
        task = progress.add_task("", total=max(1.0, deadline - start))
        yield lambda: progress.update(task, completed=time.monotonic() - start)
