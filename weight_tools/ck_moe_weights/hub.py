"""Sources that are Hugging Face names."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError
from huggingface_hub.utils import tqdm

from ck_moe_weights.folder import CONFIG, MISTRAL_CONFIG, config_file, is_loose_shard, second_copies
from ck_moe_weights.shards import Tensor

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_REFUSALS = (401, 403)


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


@dataclass(frozen=True)
class Download:
    """The files of a repository, less any second copy of its weights."""

    name: str
    revision: str
    config_name: str
    left_out: list[str]
    size: int
    missing_bytes: int

    def config(self) -> Path:
        with _asking(self.name):
            return Path(huggingface_hub.hf_hub_download(self.name, self.config_name, revision=self.revision))

    def fetch(self) -> Path:
        with _asking(self.name):
            skipped = list(map(glob.escape, self.left_out))
            return Path(huggingface_hub.snapshot_download(self.name, revision=self.revision, ignore_patterns=skipped))


def local_path(source: str | Path) -> Path | None:
    """None for a Hugging Face name. Raises ValueError if the source is neither that nor on this machine."""
    if (path := Path(source).expanduser()).exists():
        return path
    if not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
        raise ValueError(f"{source} is no folder, and no Hugging Face name (owner/model)")
    return None


def locate(source: str | Path) -> Path | Download:
    """A folder, or what is to be fetched. Nothing is downloaded yet."""
    if path := local_path(source):
        return path
    name = str(source)
    with _asking(name):
        if huggingface_hub.is_offline_mode():  # Asking for every file would fail on the second copies, never fetched.
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=[CONFIG, MISTRAL_CONFIG]))
        listing = huggingface_hub.snapshot_download(name, dry_run=True, tqdm_class=_NoBar)
    files = {file.filename: file for file in listing}
    config_name = config_file(name, files)
    left_out = second_copies(config_name, [each for each in files if not is_loose_shard(config_name, each)])
    kept = [file for each, file in files.items() if each not in left_out]
    size = sum(file.file_size or 0 for file in kept)
    missing = sum(file.file_size or 0 for file in kept if file.will_download)
    return Download(name, kept[0].commit_hash, config_name, left_out, size, missing)


def fetch(source: str | Path) -> Path:
    found = locate(source)
    return found.fetch() if isinstance(found, Download) else found


def fetch_config(name: str, revision: str | None = None) -> Path:
    """config.json, or Mistral's params.json where there is none."""
    with _asking(name):
        try:
            return Path(huggingface_hub.hf_hub_download(name, CONFIG, revision=revision))
        except RemoteEntryNotFoundError:
            return Path(huggingface_hub.hf_hub_download(name, MISTRAL_CONFIG, revision=revision))


def fetch_headers(name: str, revision: str | None = None) -> list[Tensor]:
    """A repository's tensors, from the first bytes of each shard."""
    with _asking(name, "its headers"):
        shards = huggingface_hub.get_safetensors_metadata(name, revision=revision).files_metadata.values()
    return [
        Tensor(tensor, info.dtype, tuple(info.shape), start, end - start)
        for shard in shards
        for tensor, info in shard.tensors.items()
        for start, end in [info.data_offsets]
    ]


@contextmanager
def _asking(name: str, part: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub client's errors share no base class.
        subject = f"{name}: {part}" if part else f"{name} is no folder, and"
        raise ValueError(f"{subject} could not be fetched from Hugging Face: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    """The client wraps some refusals in advice about the network."""
    for each in (error, error.__cause__):
        if isinstance(each, HfHubHTTPError) and (status := each.response.status_code) in _REFUSALS:
            return f"it answers {status}; check the name, and that your token gives access to the model"
    return str(error).strip().partition("\n")[0]
