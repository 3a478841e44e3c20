"""The source and an existing destination are never written, and a run that is cut off carries on."""

import errno
import multiprocessing
import os
import shutil
import signal
from functools import partial

import pytest
import safetensors
import torch

from ck_moe_weights import convert, revert, staging, workers
from tests.weights.checkpoints import contents, expert_tensors, flip_byte, write

SHARD = "model-00001-of-00003.safetensors"


def _stage(target):
    return target.with_name(f"{target.name}.ck-moe-partial")


def _stop_halfway(done, total):
    if done > total / 2:
        raise KeyboardInterrupt


def _interrupt(work):
    with pytest.raises(KeyboardInterrupt):
        work(progress=_stop_halfway)


def _assert_nothing_loads(target):
    assert not target.exists()
    assert not list(_stage(target).rglob("config.json"))
    shards = list(_stage(target).rglob("*.safetensors"))
    assert shards
    for shard in shards:
        with pytest.raises(safetensors.SafetensorError):
            safetensors.safe_open(shard, "pt")


def _convert_until_killed(source, target):
    def kill(done, total):
        if done > total / 2:
            os.kill(os.getpid(), signal.SIGKILL)

    convert(source, target, pack=True, progress=kill)


def test_a_kill_leaves_nothing_that_loads_and_a_rerun_carries_on(source, packed, target):
    process = multiprocessing.get_context("spawn").Process(target=_convert_until_killed, args=(source, target))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    _assert_nothing_loads(target)
    report = convert(source, target, pack=True)
    assert report.resumed_bytes > report.source_bytes / 2
    assert contents(target) == contents(packed)
    assert not _stage(target).exists()


@pytest.mark.parametrize("room", [0, 5000, 40000])
def test_a_full_disk(source, packed, target, monkeypatch, room):
    def pwrite(descriptor, data, offset, real=os.pwrite):
        nonlocal room
        if room <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room -= (written := real(descriptor, data[:room], offset))
        return written

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", pwrite)
        with pytest.raises(OSError, match="No space left on device; the same command will carry on"):
            convert(source, target, pack=True)
    _assert_nothing_loads(target)
    convert(source, target, pack=True)
    assert contents(target) == contents(packed)


def test_a_disk_that_is_too_small_is_refused_before_the_start(source, target, monkeypatch):
    monkeypatch.setattr(staging, "free_bytes", lambda _: 1000)
    with pytest.raises(OSError, match="has 1,000 bytes free, and needs"):
        convert(source, target)
    assert list(target.parent.iterdir()) == [source]


def test_a_kill_just_before_the_last_rename(source, packed, target, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(staging.Stage, "_publish", lambda _: _stop_halfway(1, 1))
        with pytest.raises(KeyboardInterrupt):
            convert(source, target, pack=True)
    convert(source, target, pack=True)
    assert contents(target) == contents(packed)


@pytest.mark.parametrize(
    "damage",
    [
        lambda files: flip_byte(files / SHARD, -50),
        lambda files: os.truncate(files / SHARD, 3000),
        lambda files: os.truncate(files / f"ck_moe_undo/{SHARD}.undo", 3000),
        shutil.rmtree,
    ],
)
def test_damaged_leftovers_are_done_again(source, packed, target, damage):
    _interrupt(partial(convert, source, target, pack=True))
    damage(_stage(target) / "files")
    convert(source, target, pack=True)
    assert contents(target) == contents(packed)


@pytest.mark.parametrize("changed", ["source", "options"])
def test_a_rerun_starts_afresh_after_a_change(source, target, tmp_path, changed):
    _interrupt(partial(convert, source, target, pack=changed == "options"))
    if changed == "source":
        stat = (source / SHARD).stat()
        flip_byte(source / SHARD, -50)
        os.utime(source / SHARD, ns=(stat.st_atime_ns, stat.st_mtime_ns + 1))
    assert convert(source, target).resumed_bytes == 0
    convert(source, tmp_path / "fresh")
    assert contents(target) == contents(tmp_path / "fresh")


def test_a_source_that_changes_during_the_run(source, target):
    with pytest.raises(ValueError, match="changed while it was being read"):
        convert(source, target, progress=lambda *_: (source / "tokenizer.json").write_text("new"))
    assert list(target.parent.iterdir()) == [source]


def test_revert_carries_on_too(source, packed, target):
    _interrupt(partial(revert, packed, target))
    _assert_nothing_loads(target)
    assert revert(packed, target).resumed_bytes > 0
    assert contents(target) == contents(source)


def test_two_runs_on_one_destination(source, packed, target):
    def second_run(*_):
        with pytest.raises(ValueError, match="another run is writing"):
            convert(source, target)

    convert(source, target, pack=True, progress=second_run)
    assert contents(target) == contents(packed)


def test_a_destination_that_appears_during_the_run_is_kept(source, target):
    with pytest.raises(ValueError, match="exists already"):
        convert(source, target, progress=lambda *_: target.mkdir(exist_ok=True))
    assert list(target.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("source", "exists already"),
        ("empty", "exists already"),
        ("dangling", "exists already"),
        ("new/../empty", "exists already"),
        ("source/new/deeper", "inside the source"),
        ("alias/new", "inside the source"),
        ("taken", "in the way"),
    ],
)
def test_destinations_that_are_refused(source, tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "alias").symlink_to("source")
    _stage(tmp_path / "taken").mkdir()
    (_stage(tmp_path / "taken") / "thesis.txt").write_text("mine")
    before = contents(tmp_path), set(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match=message):
        convert(source, tmp_path / name)
    assert (contents(tmp_path), set(tmp_path.rglob("*"))) == before


@pytest.mark.parametrize("pack", [False, True])
def test_a_dry_run_writes_nothing_and_tells_the_disk_needed(tmp_path, pack):
    tensors = {name: torch.randn_like(tensor) for name, tensor in expert_tensors(hidden=512).items()}
    source = write(tmp_path / "source", tensors=tensors, hidden=512)
    target = tmp_path / "new" / "target"
    needed = convert(source, target, pack, dry_run=True).destination_bytes
    assert list(tmp_path.iterdir()) == [source]
    written = convert(source, target, pack).destination_bytes
    assert written == sum(map(len, contents(target).values()))
    assert written <= needed < written + 70_000


def test_work_is_handed_out_only_a_little_ahead():
    """This is what bounds the memory, whatever the size of a shard."""
    handed_out, ahead = [], []
    jobs = ((handed_out.append(job) or 1 << 24, job) for job in range(100))
    with workers.Workers(100 << 24, None) as pool:
        pool.run(lambda job: job, jobs, lambda job: ahead.append(len(handed_out) - job))
    assert len(ahead) == 100
    assert max(ahead) <= 8
