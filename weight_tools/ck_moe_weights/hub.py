"""Sources that are Hugging Face names."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils import tqdm

from ck_moe_weights.config import HUB_NAME
from ck_moe_weights.folder import CONFIG, MISTRAL_CONFIG, config_file, is_loose_shard, second_copies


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


def locate(source: str | Path) -> Path | Download:
    """A folder, or what is to be fetched. Nothing is downloaded yet."""
    path, name = Path(source).expanduser(), str(source)
    if path.exists():
        return path
    if not (isinstance(source, str) and HUB_NAME.fullmatch(name)):
        raise ValueError(f"{source} is no folder, and no Hugging Face name (owner/model)")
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


@contextmanager
def _asking(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub client's errors share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name} is no folder, and could not be fetched from Hugging Face: {cause}") from error
