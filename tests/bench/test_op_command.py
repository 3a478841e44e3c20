"""`ck-moe bench --op` as a user meets it, with a stand-in for the worker processes."""

import json

import pytest

from tests.bench.test_command import bench
from vllm_ck_moe.bench import command as layer_command
from vllm_ck_moe.bench.ops import command
from vllm_ck_moe.bench.ops.catalog import OPS, find_jobs
from vllm_ck_moe.bench.ops.measure import gpu_bytes
from vllm_ck_moe.bench.ops.results import OpCell
from vllm_ck_moe.bench.workers import waves

H100_BYTES = 78 * 2**30


def pretend_cell(op, shape):
    """We take twice the floor. The peer takes four times ours with few rows, and as long as we do elsewhere."""
    cell = OpCell.of(op, shape)
    cell.ours_us = 2 * cell.floor_us
    cell.peer_us = cell.ours_us * (4 if shape.kind == "few rows" else 1)
    return cell


@pytest.fixture
def machine(monkeypatch):
    """Returns the function that sets how each shape's cell is made."""

    def use(make_cell):
        def run_wave(results, timeout, advance, work):
            for result in results:
                for shape in result.job.cells:
                    result.cells.append(make_cell(result.job.op, shape))
                    advance()

        monkeypatch.setattr(command, "run_wave", run_wave)

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda index: "none")
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda index: (H100_BYTES, H100_BYTES))
    monkeypatch.setattr("triton.knobs.runtime.interpret", False)
    monkeypatch.setattr(layer_command, "find_spec", lambda package: True)
    monkeypatch.setattr(layer_command, "version", lambda package: "1")
    use(pretend_cell)
    return use


@pytest.mark.parametrize("processes", [1, 9, 16, 200])
def test_every_shape_goes_to_one_process(processes):
    jobs = find_jobs("all,softmax", "", processes)
    assert len(jobs) == min(max(processes, len(OPS)), 16)
    for op, known in OPS.items():
        names = [shape.name for job in jobs if job.op == op for shape in job.cells]
        assert sorted(names) == sorted({shape.name for shape in known.shapes})
        assert len(names) >= 8


def test_all_ops_are_one_wave_on_an_h100_with_a_tenth_to_spare():
    jobs = find_jobs("all", "", 16)
    assert waves(jobs, 0.9 * H100_BYTES, 16, gpu_bytes) == [jobs]


def test_json_keeps_the_order_of_shapes_and_sums_up_each_kind(machine, tmp_path):
    result = bench("--op", "flatmm-masked, softmax", "--jobs", 8, "--json", "--output", tmp_path / "out.json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report) == (0, json.loads((tmp_path / "out.json").read_text()))
    expected = [shape.name for op in ("flatmm-masked", "softmax") for shape in OPS[op].shapes]
    assert [cell["shape"] for cell in report["cells"]] == expected
    masked = report["summary"]["flatmm-masked"]
    assert [masked[kind]["geometric_mean"] for kind in ("few rows", "large groups")] == pytest.approx([4, 1])
    assert (masked["16-bit"]["over_floor"], masked["16-bit"]["worst"]) == pytest.approx((2, 1))
    assert ["all" in kinds for kinds in report["summary"].values()] == [False, True]  # No mean mixes two peers.
    assert report["summary"]["softmax"]["large, rows on chip"]["bandwidth_share"] == pytest.approx(0.5)


def test_a_failed_peer_keeps_our_time_and_fails_the_command(machine):
    def make_cell(op, shape):
        cell = pretend_cell(op, shape)
        if shape.tokens == 256:
            cell.ours_us, cell.peer_us, cell.failure = 77.7, None, "peer failed"
        return cell

    machine(make_cell)
    result = bench("--op", "sort", "--jobs", 1)
    assert (result.exit_code, result.stderr.strip()) == (1, "ck-moe: sort, 256x2 of 8, tile 64 and 1 more: peer failed")
    assert result.stdout.count("77.7") == 2
    assert "all: geometric mean 1.000x the peer over 6 cells (2 more failed)" in result.stdout


def test_a_floor_below_any_launch_is_not_compared_with(machine):
    cells = json.loads(bench("--op", "softmax", "--match", "8x1", "--json").stdout)["cells"]
    assert [(cell["shape"], cell["over_floor"]) for cell in cells[:2]] == [("8x128 fp32", None), ("524288x128 bf16", 2)]
    assert "the floor" not in bench("--op", "sort").stdout


def test_an_interrupted_run_keeps_what_it_has_timed(machine, tmp_path):
    def make_cell(op, shape):
        if shape is OPS[op].shapes[3]:
            raise KeyboardInterrupt
        return pretend_cell(op, shape)

    machine(make_cell)
    assert bench("--op", "sort", "--jobs", 1, "--output", tmp_path / "out.json").exit_code
    assert len(json.loads((tmp_path / "out.json").read_text())["cells"]) == 3


def test_only_peers_from_vllm_need_it(machine, monkeypatch):
    monkeypatch.setattr(layer_command, "find_spec", lambda package: None if package == "vllm" else True)
    result = bench("--op", "softmax,grouped-gemm,flatmm-list,flatmm-masked", "--match", "bf16", "--json")
    report = json.loads(result.stdout)
    assert "vllm" not in report["environment"]
    assert {cell["peer"] for cell in report["cells"]} == {"torch.softmax", "torch.matmul loop", "torch.bmm"}
    assert "the peer of sort needs vLLM" in bench("--op", "softmax,sort").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "flatmm"], "--op takes all, flatmm-contiguous"),
        (["--op", ""], "--op takes"),
        (["--op", "sort", "--match", "fp8"], "no shape of sort has 'fp8'"),
        (["--match", "fp8"], "--match needs --op"),
        (["--op", "sort", "qwen3-30b"], "does not go with qwen3-30b"),
        (["--op", "sort", "--dtype", "fp16"], "does not go with --dtype"),
        (["--op", "sort", "--stock-backend", "triton"], "does not go with --stock-backend"),
        (["--op", "softmax"], "needs a GPU"),
    ],
)
def test_a_mistake_gets_one_line(monkeypatch, arguments, message):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    result = bench(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


@pytest.mark.gpu
def test_a_real_run():
    result = bench("--op", "softmax", "--match", "1024x1024", "--json")
    assert result.exit_code == 0, result.stderr
    (cell,) = json.loads(result.stdout)["cells"]
    assert 0 < cell["ours_error"] < 5e-3
    assert cell["speedup"]
