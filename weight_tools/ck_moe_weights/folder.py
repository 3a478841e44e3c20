"""What a checkpoint's folder holds: its config, the shards that a loader would read, and everything else."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ck_moe_weights.config import read_json
from ck_moe_weights.marker import Marker
from ck_moe_weights.shards import LFS_POINTER, Shard

CONFIG, MISTRAL_CONFIG = "config.json", "params.json"
_INDEXES = {CONFIG: "model.safetensors.index.json", MISTRAL_CONFIG: "consolidated.safetensors.index.json"}
_BOOKKEEPING = (".git", ".cache")
_NUMBERED = re.compile(r"(.*-)(\d+)(-of-(\d+)\.safetensors)")
_SHARD = re.compile(r"(?!adapter_model|consolidated)[^/.][^/]*\.safetensors")
_MISTRAL_SHARD = re.compile(r"consolidated[^/]*\.safetensors")

# The same weights once more. A loader would pick most of these in place of the converted ones.
_SECOND_COPY = re.compile(
    r"(original|metal)/.*\.(safetensors|bin|pt|pth)(\.index\.json)?"
    r"|(.*/)?consolidated[^/]*\.(safetensors|pt|pth|json)|[^/]*\.gguf|model\.safetensors"
    r"|(pytorch_|tf_|flax_)?model[^/]*\.(bin|pt|pth|h5|msgpack)(\.index\.json)?"
)
_OTHER_KINDS = {
    r"adapter_(config|model)\..*": "an adapter: merge it into its base model first",
    r".*\.gguf": "GGUF weights: use the model's safetensors release",
    r".*\.(bin|pt|pth)": "pickled weights, which can run code: save the model as safetensors first",
}


@dataclass(frozen=True)
class Folder:
    """Files are named by their path inside `root`."""

    root: Path
    config_name: str
    config: dict[str, Any]
    shards: dict[str, Shard]
    others: list[str]
    second_copies: list[str]

    @classmethod
    def read(cls, root: Path) -> Folder:
        """Raises ValueError, naming the file or tensor, if the folder is incomplete or inconsistent."""
        if not root.is_dir():
            raise ValueError(f"{root} is not a folder")
        names = sorted(path.relative_to(root).as_posix() for path in _files(root))
        config_name = config_file(root, names)
        config = read_json(root / config_name)
        if (index := _INDEXES[config_name]) in names:
            shards = _indexed_shards(root / index)
        else:
            shards = {name: Shard.read(root / name) for name in _loose_shards(root, config_name, names)}
        rest = [name for name in names if name != config_name and name not in shards]
        copies = second_copies(config_name, rest)
        others = [name for name in rest if name not in copies]
        for name in others:
            if name.startswith("tokenizer") and _is_pointer(root / name):
                raise ValueError(f"{root / name} is only a Git LFS pointer: run `git lfs pull`")
        return cls(root, config_name, config, shards, others, copies)

    @property
    def files(self) -> list[str]:
        return [self.config_name, *self.shards, *self.others]


def read_marker(root: Path) -> Marker | None:
    """From whichever of a folder's configs has one. Raises ValueError for a newer format or a damaged marker."""
    configs = (read_json(root / name) for name in _INDEXES if (root / name).is_file())
    return next(filter(None, map(Marker.from_config, configs)), None)


def config_file(where: Path | str, names: Collection[str]) -> str:
    """The config that goes with a folder's weights. Raises ValueError for the kinds of folder that have none."""
    if presharded := next((name for name in names if re.fullmatch(r"model-rank-.*\.safetensors", name)), None):
        raise ValueError(f"{where} is pre-sharded for one tensor-parallel size ({presharded}): use the whole model")
    if _INDEXES[CONFIG] in names or any(map(_SHARD.fullmatch, names)):
        return CONFIG
    if any(map(_MISTRAL_SHARD.fullmatch, names)):
        return MISTRAL_CONFIG
    for pattern, kind in _OTHER_KINDS.items():
        if found := next((name for name in names if re.fullmatch(pattern, name)), None):
            raise ValueError(f"{where} has no safetensors model, only {found}, which is {kind}")
    raise ValueError(f"{where} has no safetensors files")


def is_loose_shard(config_name: str, name: str) -> bool:
    """Whether vLLM would read the file, if there were no index."""
    return bool((_SHARD if config_name == CONFIG else _MISTRAL_SHARD).fullmatch(name))


def second_copies(config_name: str, names: Collection[str]) -> list[str]:
    """Of the files that are no shards, those that repeat the weights."""
    return [name for name in names if _SECOND_COPY.fullmatch(name) and name != _INDEXES[config_name]]


def _files(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, as a Hugging Face snapshot is made of them."""
    real = folder.resolve()
    if any(parent.is_relative_to(real) for parent in parents):
        raise ValueError(f"{folder} links to a folder that holds it")
    for path in folder.iterdir():
        if path.name in _BOOKKEEPING:
            continue
        if path.is_dir():
            yield from _files(path, (*parents, real))
        elif path.is_file():
            yield path
        else:
            raise ValueError(f"{path} is {'a broken link' if path.is_symlink() else 'no ordinary file'}")


def _indexed_shards(index: Path) -> dict[str, Shard]:
    places = read_json(index).get("weight_map")
    if not (isinstance(places, dict) and places and all(isinstance(place, str) for place in places.values())):
        raise ValueError(f"{index} has no weight_map from tensors to files")
    names = {place: PurePosixPath(place).as_posix() for place in sorted(set(places.values()))}
    for place, name in names.items():
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"{index} names {place!r}, which is outside its folder")
        if not (index.parent / name).is_file():
            raise ValueError(f"{index.parent / name} is missing, though {index.name} lists it")
    shards = {name: Shard.read(index.parent / name) for name in names.values()}
    held = {name: {tensor.name for tensor in shard.tensors} for name, shard in shards.items()}
    for tensor, place in places.items():
        if tensor not in held[names[place]]:
            raise ValueError(f"{index} is stale: {tensor} is not in {place}")
    return shards


def _loose_shards(root: Path, config_name: str, names: list[str]) -> list[str]:
    shards = [name for name in names if is_loose_shard(config_name, name)]
    for match in filter(None, map(_NUMBERED.fullmatch, shards)):
        start, number, end, count = match.groups()
        # Some releases count from 0, so only the numbers that both ways have are sure.
        sure = range(1, int(count) + (f"{start}{0:0{len(number)}}{end}" not in shards))
        if missing := next((name for n in sure if (name := f"{start}{n:0{len(number)}}{end}") not in shards), None):
            raise ValueError(f"{root / missing} is missing")
    return shards


def _is_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(LFS_POINTER)) == LFS_POINTER
