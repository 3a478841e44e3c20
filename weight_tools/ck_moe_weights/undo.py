"""The files that conversion adds to a folder: the note, and what `revert` needs. No loader reads them."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ck_moe_weights.config import read_json
from ck_moe_weights.marker import VERSION
from ck_moe_weights.records import checksum

FOLDER = "ck_moe_undo"
MANIFEST = f"{FOLDER}/manifest"
CONFIG = f"{FOLDER}/config"
NOTE = "CK_MOE_README.md"


@dataclass(frozen=True)
class Manifest:
    """`shards` has the checksum of each one's original header, and `config` that of the original config."""

    marker: dict[str, Any]
    piece_bytes: int
    config: int
    shards: dict[str, int]
    left_out: list[str]

    @classmethod
    def read(cls, root: Path) -> Manifest:
        if not (root / FOLDER).exists():
            raise ValueError(f"{root / FOLDER} is missing; the model serves without it, but cannot be turned back")
        fields = read_json(root / MANIFEST)
        if fields.pop("checksum", None) != _checksum(fields):
            raise ValueError(f"{root / MANIFEST} is damaged")
        return cls(**fields)

    def __bytes__(self) -> bytes:
        return json.dumps(asdict(self) | {"checksum": _checksum(asdict(self))}, indent=1).encode() + b"\n"


def journal_name(shard: str) -> str:
    """The file with a shard's original header and the record of each piece."""
    return f"{FOLDER}/{shard}.undo"


def is_added(name: str) -> bool:
    return name == NOTE or name.partition("/")[0] == FOLDER


def note(packed: bool) -> bytes:
    form = "packed into 12 bits" if packed else "shuffled into tiles"
    return f"""\
# This checkpoint needs the vllm-ck-moe plugin

`ck-moe convert` wrote this folder, in format version {VERSION}. The experts' matrices are {form}.

Without the plugin, vLLM and transformers stop with a size mismatch. That is on purpose: read as ordinary weights,
these would give nonsense. Do not force them to load, as with `ignore_mismatched_sizes`.

- To serve it, install vllm-ck-moe beside vLLM and run `vllm serve THIS_FOLDER`.
- To get the original back, byte for byte, run `ck-moe revert THIS_FOLDER NEW_FOLDER`. That needs `{FOLDER}/`.
""".encode()


def _checksum(fields: dict[str, Any]) -> int:
    return checksum(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
