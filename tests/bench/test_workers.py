"""Worker processes with stand-ins for the GPU work: one shape's failure must not cost the others."""

import os
import signal
import time

from vllm_ck_moe.bench.results import Cell, ShapeResult
from vllm_ck_moe.bench.shapes import GRID_SHAPES, NAMED_SHAPES, Job
from vllm_ck_moe.bench.timing import WARM_REPLAYS, median_us
from vllm_ck_moe.bench.workers import gpu_bytes, holding_gpu, run_wave, waves

SHAPE = NAMED_SHAPES["granite-1b"]


def pretend(job, folder, send, timeout):
    with holding_gpu(timeout, exclusive=False):
        print("noise from a library", flush=True)
        if job.name == "raises":
            raise RuntimeError("out of memory\nand a long story")
        if job.name == "hangs":
            signal.pause()
    with holding_gpu(timeout, exclusive=True):
        alone = folder.parent / "timing"
        alone.mkdir()  # Raises if another worker is timing.
        time.sleep(0.1)
        alone.rmdir()
        for routing, tokens in job.cells:
            send(Cell(job.name, routing, tokens, ours_us=1.0, stock_us=2.0))
            if job.name == "crashes":
                os._exit(3)


def test_failures_stay_with_their_shape(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    names = ["raises", "hangs", "crashes", "works"]
    results = [ShapeResult(Job(name, SHAPE, tokens=(1, 4))) for name in names]
    run_wave(results, 5, lambda: None, pretend)
    raises, hangs, crashes, works = (result.cells for result in results)

    assert [cell.speedup for cell in works] == [2, 2]
    assert [cell.speedup for cell in crashes] == [2, None]
    assert "code 3" in crashes[1].failure
    assert all("--timeout" in cell.failure for cell in hangs)
    assert [cell.failure for cell in raises] == ["RuntimeError: out of memory"] * 2
    assert "a long story" in results[0].log.read_text()
    assert "noise" not in capfd.readouterr().out
    assert len(list(tmp_path.glob("ck-moe-bench-*"))) == 3


def test_waves_fit_the_memory_and_lose_no_job():
    jobs = [Job(str(index), SHAPE) for index in range(5)]
    assert waves(jobs, 2 * gpu_bytes(jobs[0]), most=9) == [jobs[:2], jobs[2:4], jobs[4:]]
    assert waves(jobs, 2**50, most=3) == [jobs[:3], jobs[3:]]
    assert waves(jobs, 1, most=9) == [[job] for job in jobs]


def test_the_grid_with_both_routings_is_one_wave_on_an_h100():
    jobs = [Job(name, NAMED_SHAPES[name], routings=("uniform", "skewed")) for name in GRID_SHAPES]
    assert waves(jobs, 78 * 2**30, most=16) == [jobs]


def test_graphs_take_turns_and_warm_replays_do_not_count():
    order = []

    class Graph:
        def replay_us(self):
            order.append(self)
            return 1000 if order.count(self) <= WARM_REPLAYS else order.count(self) - WARM_REPLAYS

    graphs = [Graph(), Graph()]
    assert median_us(graphs) == [5, 5]
    assert order == graphs * (len(order) // 2)
