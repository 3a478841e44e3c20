"""From an ordinary checkpoint to a converted one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from ck_moe_weights import hub, pieces, undo
from ck_moe_weights.architectures import Architecture
from ck_moe_weights.buffers import buffer
from ck_moe_weights.codec import encode
from ck_moe_weights.config import read_json
from ck_moe_weights.experts import find_matrices
from ck_moe_weights.folder import MISTRAL_CONFIG, Folder
from ck_moe_weights.marker import KEY, Marker, Matrix
from ck_moe_weights.pieces import Piece
from ck_moe_weights.records import Record, checksum
from ck_moe_weights.report import Report, count_kinds
from ck_moe_weights.shards import Shard
from ck_moe_weights.staging import Stage, check_new, free_bytes
from ck_moe_weights.workers import Progress, Workers

# Room for the undo files. How many weights packing rounds is not known beforehand: Granite's take 0.03% of it.
_UNDO_SHARE = {False: 0.0001, True: 0.002}


def convert(
    source: str | Path,
    destination: str | Path,
    pack: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Write `source`, a folder or a Hugging Face name, with its experts shuffled, or with `pack` in 12 bits.

    Raises ValueError for a source that cannot be converted or a destination that exists, and OSError if the disk
    fails. After that or a kill, the same call carries on. `progress` is called with the bytes done and the total.
    """
    target = Path(destination).expanduser()
    check_new(target)
    report = Report(str(source), str(target), pack, dry_run, free_bytes=free_bytes(target))
    if isinstance(root := hub.locate(source), hub.Download):
        with _refusing(source):
            Architecture.from_config(read_json(root.config()), root.config_name == MISTRAL_CONFIG)
        report.left_out, report.download_bytes = list(root.left_out), root.missing_bytes
        if dry_run and root.missing_bytes > root.size // 100:  # The weights are not here, so sizes must do.
            report.source_bytes = report.destination_bytes = root.size
            return report
        root = root.fetch()

    folder = Folder.read(root)
    with _refusing(source):
        matrices = _plan(folder, pack)
    stored = {name: shard.converted(matrices) for name, shard in folder.shards.items()}
    marker = Marker(pack, tuple(dict.fromkeys(matrices.values()))).as_json()
    stage = Stage(folder, target, {"convert": marker, "piece_bytes": pieces.PIECE_BYTES})

    report.matrices, report.tensors = count_kinds(matrices), sum(len(shard.tensors) for shard in stored.values())
    report.left_out = sorted({*report.left_out, *folder.second_copies})
    report.source_bytes = sum((root / name).stat().st_size for name in folder.files)
    growth = sum(stored[name].size - shard.size + len(shard.header) for name, shard in folder.shards.items())
    report.destination_bytes = round(report.source_bytes * (1 + _UNDO_SHARE[pack])) + growth + (1 << 16)
    if dry_run:
        return report

    original = (root / folder.config_name).read_bytes()
    sums = {name: checksum(shard.header) for name, shard in folder.shards.items()}
    manifest = undo.Manifest(marker, pieces.PIECE_BYTES, checksum(original), sums, report.left_out)
    total = sum(tensor.size for shard in folder.shards.values() for tensor in shard.tensors)
    with stage.open(report.destination_bytes), Workers(total, progress) as workers:
        for name, shard in folder.shards.items():
            with (
                (root / name).open("rb") as plain,
                stage.create(name, stored[name].size) as output,
                stage.create(undo.journal_name(name)) as journal,
            ):
                writer = _ShardWriter(plain, output, journal, workers, report)
                writer.write(shard, pieces.cut(shard, stored[name], matrices, manifest.piece_bytes))
        for name in folder.others:
            stage.copy(name)
        stage.write(undo.CONFIG, original)
        stage.write(undo.MANIFEST, bytes(manifest))
        stage.write(undo.NOTE, undo.note(pack))
        config = json.dumps(folder.config | {KEY: marker}, indent=2) + "\n"
        stage.finish({name: shard.header for name, shard in stored.items()}, config.encode())
        report.destination_bytes = stage.size()
    return report


@contextmanager
def _refusing(source: str | Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot convert {source}: {error}") from error


def _plan(folder: Folder, pack: bool) -> dict[str, Matrix]:
    architecture = Architecture.from_config(folder.config, folder.config_name == MISTRAL_CONFIG)
    for name, shard in folder.shards.items():
        if KEY in shard.metadata:
            raise ValueError(f"{name} is converted already, though the config does not say so")
        if shard.metadata.get("format") == "mlx":
            raise ValueError(f"{name} holds MLX weights, which vLLM does not load")
    if clash := next(filter(undo.is_added, folder.files), None):
        raise ValueError(f"{clash} is left from a converted folder: remove it")
    return find_matrices(architecture, [tensor for shard in folder.shards.values() for tensor in shard.tensors], pack)


class _ShardWriter:
    """The journal gains a record as each piece is written, so it is both the undo file and the place to resume."""

    def __init__(self, plain: BinaryIO, output: BinaryIO, journal: BinaryIO, workers: Workers, report: Report) -> None:
        self._plain, self._output, self._journal, self._workers, self._report = plain, output, journal, workers, report

    def write(self, shard: Shard, todo: Iterator[Piece]) -> None:
        self._journal.write(shard.header)
        todo = self._skip_done(todo)
        self._journal.truncate()
        self._workers.run(self._convert, ((piece.plain.size, piece) for piece in todo), self._keep)

    def _skip_done(self, todo: Iterator[Piece]) -> Iterator[Piece]:
        """Earlier work is read back, since a power cut may have kept a record and lost its piece."""
        for piece in todo:
            end, record = self._journal.tell(), Record.read(self._journal, piece)
            if not (record and record.vouches_for(piece.stored.read(self._output, buffer("in", piece.stored.size)))):
                self._journal.seek(end)
                return chain([piece], todo)
            self._report.resumed_bytes += piece.plain.size
            self._report.rounded_weights += record.count
            self._workers.advance(piece.plain.size)
        return todo

    def _convert(self, piece: Piece) -> Record:
        stored, record = encode(piece, piece.plain.read(self._plain, buffer("in", piece.plain.size)))
        piece.stored.write(self._output, stored)
        return record

    def _keep(self, record: Record) -> None:
        self._journal.write(bytes(record))
        self._journal.flush()
        self._report.rounded_weights += record.count
