"""Building a folder beside its destination, so that it appears whole or not at all and a rerun can carry on."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from ck_moe_weights.folder import Folder

_SUFFIX = ".ck-moe-partial"
_JOB, _FILES = "job", "files"


class Stage:
    """Raises ValueError unless `destination` is new and apart from the source. Nothing is written before `open`."""

    def __init__(self, source: Folder, destination: Path, options: dict[str, Any]) -> None:
        self._source, self._options, self.destination = source, options, destination
        check_new(destination)
        real = Path(os.path.realpath(destination))
        self.path = real.with_name(real.name + _SUFFIX)
        self.files = self.path / _FILES
        for folder in {(source.root / name).parent.resolve() for name in source.files}:
            if real.is_relative_to(folder):
                raise ValueError(f"{destination} is inside the source, which must stay as it is")
            if folder.is_relative_to(self.path):
                raise ValueError(f"the source is inside {self.path}, which holds unfinished work")
        if os.path.lexists(self.path) and not self._is_ours():
            raise ValueError(f"{self.path} is in the way: move it, or choose another destination")
        self._job = self._describe_job()

    def held_bytes(self) -> int:
        """The disk space that an earlier run has taken, and that this one will reuse or release."""
        return sum(min(stat.st_size, stat.st_blocks * 512) for stat in map(Path.stat, self._staged_files()))

    def size(self) -> int:
        return sum(path.stat().st_size for path in self._staged_files())

    @contextmanager
    def open(self, needed_bytes: int) -> Iterator[None]:
        """Fill `files` meanwhile. They become the destination unless that raises."""
        free = free_bytes(self.destination)
        if (lacking := needed_bytes - self.held_bytes() - free) > 0:
            cause = f"the disk has {free:,} bytes free, and needs {lacking:,} more"
            raise OSError(errno.ENOSPC, cause, str(self.destination))
        self.path.mkdir(parents=True, exist_ok=True)
        with open_kept(self.path / _JOB) as job:
            try:
                fcntl.flock(job, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is writing {self.destination}") from None
            try:
                check_new(self.destination)
                self._claim(job)
                yield
                self._publish()
            except ValueError:
                self._discard()  # A rerun would fail in the same way.
                raise
            except OSError as error:
                cause = f"{error.strerror}; the same command will carry on from {self.path}"
                raise OSError(error.errno, cause, error.filename or str(self.destination)) from error
        self._discard()

    def create(self, name: str, size: int | None = None) -> BinaryIO:
        """A staged file, with what an earlier run wrote."""
        (self.files / name).parent.mkdir(parents=True, exist_ok=True)
        file = open_kept(self.files / name)
        if size is not None and os.fstat(file.fileno()).st_size != size:
            file.truncate(size)
        return file

    def write(self, name: str, data: bytes) -> None:
        with self.create(name, len(data)) as file:
            file.write(data)

    def copy(self, name: str) -> None:
        (self.files / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self._source.root / name, self.files / name)

    def finish(self, headers: dict[str, bytes], config: bytes) -> None:
        """No loader reads a shard without its header, so these come last, once the data is on the disk."""
        if self._describe_job() != self._job:
            raise ValueError(f"{self._source.root} changed while it was being read")
        self._sync()
        for name, header in headers.items():
            with self.create(name) as file:
                file.write(header)
        self.write(self._source.config_name, config)

    def _is_ours(self) -> bool:
        if self.path.is_symlink() or not self.path.is_dir():
            return False
        return {path.name for path in self.path.iterdir()} in (set(), {_JOB}, {_JOB, _FILES})

    def _describe_job(self) -> bytes:
        stats = {name: (self._source.root / name).stat() for name in self._source.files}
        files = {name: [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for name, stat in stats.items()}
        return json.dumps([str(self._source.root.resolve()), self._options, files]).encode()

    def _claim(self, job: BinaryIO) -> None:
        """Work that was done on another source, or with other options, is thrown away."""
        if job.read() != self._job:
            if self.files.exists():
                shutil.rmtree(self.files)
            job.seek(0)
            job.truncate()
            job.write(self._job)
            job.flush()
        self.files.mkdir(exist_ok=True)

    def _publish(self) -> None:
        self._sync()
        check_new(self.destination)
        self.files.rename(self.destination)

    def _discard(self) -> None:
        """The job file goes last, as it marks the folder as ours. Another run may be here at the same moment."""
        for folder in (self.files, self.path):
            shutil.rmtree(folder, ignore_errors=True)

    def _staged_files(self) -> list[Path]:
        return [path for path in self.files.rglob("*") if path.is_file()]

    def _sync(self) -> None:
        for path in self._staged_files():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def check_new(destination: Path) -> None:
    if os.path.lexists(destination) or os.path.lexists(os.path.realpath(destination)):
        raise ValueError(f"{destination} exists already, and is never overwritten: name a new folder")


def free_bytes(destination: Path) -> int:
    return shutil.disk_usage(next(filter(Path.exists, destination.absolute().parents))).free


def open_kept(path: Path) -> BinaryIO:
    """To read and write anywhere, made if need be and never emptied."""
    return open(path, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666))
