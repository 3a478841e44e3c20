"""From a converted checkpoint back to its source: to write it, or to compare with it."""

import filecmp
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ck_moe_weights import hub, pieces, undo
from ck_moe_weights.buffers import buffer
from ck_moe_weights.codec import decode
from ck_moe_weights.config import read_json
from ck_moe_weights.folder import Folder
from ck_moe_weights.marker import KEY, Marker
from ck_moe_weights.pieces import Piece
from ck_moe_weights.records import Record, checksum
from ck_moe_weights.report import Report, count_kinds
from ck_moe_weights.shards import Shard
from ck_moe_weights.staging import Stage, check_new
from ck_moe_weights.workers import Progress, Workers


def revert(source: str | Path, destination: str | Path, progress: Progress | None = None) -> Report:
    """Write the checkpoint that `source` was converted from, byte for byte. Raises as `convert` does, and on damage."""
    target = Path(destination).expanduser()
    check_new(target)
    converted = _Converted(source)
    report = converted.report(source, target)
    stage = Stage(converted.folder, target, {"revert": True})
    sizes = [shard.size for shard in converted.originals.values()]
    needed = sum(sizes) + sum((converted.root / name).stat().st_size for name in converted.others)

    with stage.open(needed), Workers(converted.total, progress) as workers:
        for name, shard in converted.originals.items():
            resuming = (stage.files / name).exists()
            with stage.create(name, shard.size) as output:
                is_done = partial(_holds, output) if resuming else None
                converted.restore(name, workers, report, partial(_write, output), is_done)
        for name in converted.others:
            stage.copy(name)
        stage.finish({name: shard.header for name, shard in converted.originals.items()}, converted.plain_config())
        report.destination_bytes = stage.size()
    return report


def verify(converted: str | Path, against: str | Path, progress: Progress | None = None) -> Report:
    """Check that `converted` is whole and reverts to `against`. Raises ValueError naming the first difference."""
    ours, theirs = _Converted(converted), Folder.read(hub.fetch(against))
    if KEY in theirs.config:
        raise ValueError(f"{against} is converted too: verify against the original")
    if copies := ours.folder.second_copies:
        raise ValueError(f"a loader may read {ours.root / copies[0]} in place of the converted weights: remove it")
    _compare_files(ours, theirs)
    report = ours.report(against, ours.root)
    with Workers(ours.total, progress) as workers:
        for name, shard in ours.originals.items():
            _compare_headers(shard, theirs.shards[name], theirs.root / name)
            with (theirs.root / name).open("rb") as file:
                ours.restore(name, workers, report, partial(_compare_piece, file))
    return report


class _Converted:
    """A converted folder whose config, headers and undo files agree. Raises ValueError otherwise."""

    def __init__(self, source: str | Path) -> None:
        self.root = hub.fetch(source)
        self.folder = Folder.read(self.root)
        if not (marker := Marker.from_config(self.folder.config)):
            raise ValueError(f"{source} is not converted: its {self.folder.config_name} has no key {KEY}")
        self._marker, self._manifest = marker, undo.Manifest.read(self.root)
        if self.folder.config[KEY] != self._manifest.marker:
            raise ValueError(f"the {KEY} key of {self.root / self.folder.config_name} was changed")
        if odd := self.folder.shards.keys() ^ self._manifest.shards.keys():
            raise ValueError(f"{self.root / min(odd)} was added or removed after the conversion")
        self.others = [name for name in self.folder.others if not undo.is_added(name)]
        stored = [tensor for shard in self.folder.shards.values() for tensor in shard.tensors]
        self._matrices = {each.name: kind for each in stored if (kind := marker.classify(each.name, each.shape))}
        self.originals = {name: self._original(name) for name in self.folder.shards}
        self.total = sum(tensor.size for shard in self.originals.values() for tensor in shard.tensors)

    def report(self, source: str | Path, destination: Path) -> Report:
        report = Report(str(source), str(destination), self._marker.packed, left_out=self._manifest.left_out)
        report.matrices = count_kinds(self._matrices)
        report.tensors = sum(len(shard.tensors) for shard in self.originals.values())
        return report

    def plain_config(self) -> bytes:
        """The original file, unless a setting was edited since."""
        original = (self.root / undo.CONFIG).read_bytes()
        if checksum(original) != self._manifest.config:
            raise ValueError(f"{self.root / undo.CONFIG} is damaged")
        now = {key: value for key, value in self.folder.config.items() if key != KEY}
        same = _canonical(now) == _canonical(read_json(self.root / undo.CONFIG))
        return original if same else json.dumps(now, indent=2).encode() + b"\n"

    def restore(
        self,
        name: str,
        workers: Workers,
        report: Report,
        use: Callable[[Piece, np.ndarray], None],
        is_done: Callable[[Piece, Record], bool] | None = None,
    ) -> None:
        """Give the plain bytes of each piece of a shard to `use`, on the workers' threads."""

        def jobs() -> Iterator[tuple[int, tuple[Piece, Record]]]:
            journal.seek(len(self.originals[name].header))
            shards = self.originals[name], self.folder.shards[name]
            for piece in pieces.cut(*shards, self._matrices, self._manifest.piece_bytes):
                if not (record := Record.read(journal, piece)):
                    raise ValueError(f"{journal.name} is damaged or cut short")
                report.rounded_weights += record.count
                yield piece.plain.size, (piece, record)

        def work(job: tuple[Piece, Record]) -> int:
            piece, record = job
            if is_done and is_done(piece, record):
                return piece.plain.size
            plain = decode(piece, piece.stored.read(stored, buffer("in", piece.stored.size)), record)
            if plain is None:
                raise ValueError(f"{piece.tensor.name} in {stored.name} is damaged, or its record in {journal.name} is")
            use(piece, plain)
            return 0

        def count_resumed(size: int) -> None:
            report.resumed_bytes += size

        with (self.root / name).open("rb") as stored, (self.root / undo.journal_name(name)).open("rb") as journal:
            workers.run(work, jobs(), count_resumed)

    def _original(self, name: str) -> Shard:
        if (journal := undo.journal_name(name)) not in self.folder.others:
            raise ValueError(f"{self.root / journal} is missing")
        with (self.root / journal).open("rb") as file:
            original = Shard.parse(file)
        if checksum(original.header) != self._manifest.shards[name]:
            raise ValueError(f"{self.root / journal} is damaged")
        if original.converted(self._matrices).tensors != self.folder.shards[name].tensors:
            raise ValueError(f"the header of {self.root / name} was changed after the conversion")
        return original


def _write(output: BinaryIO, piece: Piece, plain: np.ndarray) -> None:
    piece.plain.write(output, plain)


def _holds(output: BinaryIO, piece: Piece, record: Record) -> bool:
    return checksum(piece.plain.read(output, buffer("in", piece.plain.size))) == record.plain_sum


def _canonical(config: dict[str, Any]) -> str:
    """As text, since NaN does not equal itself."""
    return json.dumps(config, sort_keys=True)


def _compare_files(ours: _Converted, theirs: Folder) -> None:
    if odd := {ours.folder.config_name, *ours.originals, *ours.others} ^ set(theirs.files):
        raise ValueError(f"{min(odd)} is in only one of {ours.root} and {theirs.root}")
    differing = [name for name in ours.others if not filecmp.cmp(ours.root / name, theirs.root / name, shallow=False)]
    if _canonical(json.loads(ours.plain_config())) != _canonical(theirs.config):
        differing.append(theirs.config_name)
    if differing:
        raise ValueError(f"{ours.root / differing[0]} differs from {theirs.root / differing[0]}")


def _compare_headers(ours: Shard, theirs: Shard, path: Path) -> None:
    if ours.header != theirs.header:
        odd = min((tensor.name for tensor in set(ours.tensors) ^ set(theirs.tensors)), default="the metadata")
        raise ValueError(f"the header of {path} is not the one that was converted: {odd} differs")


def _compare_piece(file: BinaryIO, piece: Piece, plain: np.ndarray) -> None:
    if not np.array_equal(piece.plain.read(file, buffer("source", piece.plain.size)), plain):
        raise ValueError(f"{piece.tensor.name} differs from the one in {file.name}")
