"""Time `convert` beside copying the same folder, and measure its peak memory. Needs no GPU and no vLLM.

python benchmarks/convert.py SCRATCH [--model NAME] [--times 10] [--cold]
"""

import json
import math
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from ck_moe_weights import convert, hub
from ck_moe_weights.folder import Folder
from ck_moe_weights.shards import Shard

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
Work = Callable[[Path, Path], object]
_LAYER = re.compile(r"(?<=layers\.)\d+")


def enlarge(source: Path, target: Path, times: int) -> Path:
    """A model of at least `times` the size, in one shard, whose layers repeat those of a one-shard `source`."""
    folder = Folder.read(source)
    ((name, shard),) = folder.shards.items()
    layers = folder.config["num_hidden_layers"]
    repeated = [tensor for tensor in shard.tensors if _LAYER.search(tensor.name)]
    more = math.ceil((times - 1) * shard.size / sum(tensor.size for tensor in repeated) * layers)
    originals = list(shard.tensors)
    for layer in range(layers, layers + more):
        twins = [tensor for tensor in repeated if f"layers.{layer % layers}." in tensor.name]
        originals += [replace(tensor, name=_LAYER.sub(str(layer), tensor.name)) for tensor in twins]
    tensors, end = [], 0
    for tensor in originals:
        tensors.append(replace(tensor, start=end))
        end += tensor.size

    target.mkdir()
    (target / "config.json").write_text(json.dumps(folder.config | {"num_hidden_layers": layers + more}))
    with (source / name).open("rb") as old, (target / name).open("wb") as new:
        new.write(Shard.build(shard.metadata, tensors).header)
        for tensor in originals:
            old.seek(len(shard.header) + tensor.start)
            new.write(old.read(tensor.size))
    return target


def copy(source: Path, target: Path) -> None:
    """The baseline ends as `convert` does, with its files on the disk."""
    subprocess.run(["cp", "-rL", "--reflink=never", "--", source, target], check=True)
    subprocess.run(["sync", "--", *target.rglob("*")], check=True)


def timed(work: Work, source: Path, target: Path) -> tuple[float, int]:
    """The seconds, and the most bytes that this process had resident meanwhile."""
    Path("/proc/self/clear_refs").write_text("5")  # resets that peak
    start = time.perf_counter()
    work(source, target)
    seconds = time.perf_counter() - start
    return seconds, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def set_cache(folder: Path, cold: bool) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                while file.read(1 << 24):
                    pass


def main(
    scratch: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A folder on the disk to measure.")],
    model: Annotated[str, typer.Option(help="A folder or a Hugging Face name, with bfloat16 experts.")] = GRANITE,
    times: Annotated[int, typer.Option(min=1, help="Repeat its layers until it is this many times as large.")] = 1,
    cold: Annotated[bool, typer.Option(help="Drop the source from the page cache before each run.")] = False,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """The three take turns, so that a change in the machine's speed reaches them all."""
    works: dict[str, Work] = {"cp and sync": copy, "convert": convert, "convert --pack": partial(convert, pack=True)}
    results: dict[str, list[tuple[float, int]]] = {label: [] for label in works}
    with tempfile.TemporaryDirectory(dir=scratch) as temporary:
        source, target = hub.fetch(model), Path(temporary, "target")
        source = enlarge(source, Path(temporary, "source"), times) if times > 1 else source
        size = sum(path.stat().st_size for path in source.rglob("*") if path.is_file())
        for _ in range(rounds):
            for label, work in works.items():
                set_cache(source, cold)
                results[label].append(timed(work, source, target))
                shutil.rmtree(target)

    medians = {label: statistics.median(seconds for seconds, _ in runs) for label, runs in results.items()}
    title = f"{size / 1e9:.2f} GB, {'cold' if cold else 'warm'} cache"
    table = Table("", "Median s", "Each run", "Over the copy", "Peak GiB", title=title)
    for (label, runs), median in zip(results.items(), medians.values(), strict=True):
        each = " ".join(f"{seconds:.2f}" for seconds, _ in runs)
        peak = "" if works[label] is copy else f"{max(peak for _, peak in runs) / 2**30:.2f}"
        table.add_row(label, f"{median:.2f}", each, f"{median / medians['cp and sync']:.2f}", peak)
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
