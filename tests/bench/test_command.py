"""`ck-moe bench` as a user meets it."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from vllm_ck_moe.bench import command
from vllm_ck_moe.bench.results import Cell, Report, ShapeResult, Side
from vllm_ck_moe.bench.shapes import GRID_SHAPES, GRID_TOKENS
from vllm_ck_moe.cli import app

TINY = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 8, "num_experts_per_tok": 2}


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)])


def model_folder(folder, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(TINY | changes))
    return folder


@pytest.fixture
def jobs_run(monkeypatch):
    """In place of the GPU: we are half as fast as stock at 1 token, wrong at 13, and 8 times as fast elsewhere."""
    seen = []

    def cell(job, routing, tokens):
        if tokens == 13:
            return Cell(job.name, routing, tokens, failure="wrong result")
        host = {"ours_host_us": 10.0 * tokens, "stock_host_us": 60.0}
        return Cell(job.name, routing, tokens, job.format, 16.0 if tokens == 1 else 1.0, 8.0, 0.5, 0.02, 0.04, **host)

    def run(jobs, most_at_once, timeout):
        seen.extend(jobs)
        sides = {"ours": Side("rule of thumb", 2**20, 2**21), "stock": Side("TritonExperts", 2**20, 2**22)}
        return Report(
            {"gpu": "none"}, [ShapeResult(job, sides, [cell(job, *key) for key in job.cells]) for job in jobs]
        )

    monkeypatch.setattr(command, "check", lambda jobs: None)
    monkeypatch.setattr(command, "run", run)
    return seen


def test_help_imports_neither_torch_nor_vllm():
    script = "from vllm_ck_moe.cli import app; app(['bench', '--help'])"
    result = subprocess.run([sys.executable, "-X", "importtime", "-c", script], capture_output=True, text=True)
    assert "--tp" in result.stdout
    assert not {"torch", "vllm"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_the_default_is_the_grid(jobs_run):
    assert bench().exit_code == 0
    expected = [(name, "bfloat16", GRID_TOKENS, ("uniform",)) for name in GRID_SHAPES]
    assert [(job.name, job.dtype, job.tokens, job.routings) for job in jobs_run] == expected


def test_json_holds_cells_memory_and_summary(jobs_run, tmp_path):
    saved = tmp_path / "out.json"
    result = bench("qwen3-30b", "--tp", 2, "--tokens", "4, 1", "--routing", "both", "--json", "--output", saved)
    report = json.loads(result.stdout)
    assert report == json.loads(saved.read_text())
    assert [cell["speedup"] for cell in report["cells"]] == [0.5, 8, 0.5, 8]
    assert report["shapes"]["qwen3-30b-tp2"]["intermediate"] == 384
    assert report["shapes"]["qwen3-30b-tp2"]["stock"]["workspace_bytes"] == 2**22
    for routing in ("uniform", "skewed"):
        summary = report["summary"][routing]
        assert summary["geometric_mean"] == pytest.approx(2)
        assert (summary["cells"], summary["worst"], summary["worst_tokens"]) == (2, 0.5, 1)


def test_host_time_is_in_the_json_and_in_one_line(jobs_run, tmp_path):
    result = bench("granite-1b", "--tokens", "1,4,13", "--output", tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    figures = [(cell["ours_host_us"], cell["stock_host_us"], cell["host_speedup"]) for cell in report["cells"]]
    assert figures == [(10, 60, 6), (40, 60, 1.5), (None, None, None)]
    assert report["host_summary"]["geometric_mean"] == pytest.approx(3)
    assert "geometric mean 3.000x as fast as stock; worst 1.500x, granite-1b at 4 tokens\n" in result.stdout


def test_with_no_timed_cell_there_is_no_host_summary(jobs_run):
    assert json.loads(bench("granite-1b", "--tokens", 13, "--json").stdout)["host_summary"] is None


def test_the_quantized_grid_is_summed_up_by_width(jobs_run, tmp_path):
    result = bench("--format", "grid", "--routing", "both", "--output", tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    cells = {group: summary["cells"] for group, summary in report["summary"].items()}
    assert cells == {"uniform 8-bit": 56, "skewed 8-bit": 56, "uniform 4-bit": 24, "skewed 4-bit": 24}
    assert report["shapes"]["gpt-oss-20b:mxfp4"]["format"] == "mxfp4"
    assert result.stdout.count("error at most 0.50x stock's") == 4


def test_each_shape_runs_in_each_format(jobs_run):
    bench("granite-1b", "qwen3-30b", "--format", "int4, 16bit,int4", "--tp", 2)
    assert [job.name for job in jobs_run] == [
        "granite-1b-tp2:int4",
        "granite-1b-tp2",
        "qwen3-30b-tp2:int4",
        "qwen3-30b-tp2",
    ]


@pytest.mark.parametrize(
    ("method", "arguments", "expected", "warns"),
    [("mxfp4", [], "mxfp4", False), ("mxfp4", ["--format", "16bit"], "16bit", False), ("modelopt", [], "16bit", True)],
)
def test_a_model_is_timed_in_its_own_format_if_that_is_known(jobs_run, tmp_path, method, arguments, expected, warns):
    result = bench(model_folder(tmp_path, quantization_config={"quant_method": method}), *arguments)
    assert (result.exit_code, [job.format for job in jobs_run]) == (0, [expected])
    assert ("timed with 16-bit weights" in result.stderr) == warns


def test_a_failed_cell_keeps_the_others_and_fails_the_command(jobs_run):
    result = bench("granite-1b", "--tokens", "1,4,13")
    assert result.exit_code == 1
    assert result.stderr == "ck-moe: granite-1b: wrong result\n"
    assert "8.00x" in result.stdout
    assert "geometric mean 2.000x stock over 2 cells (1 more failed)" in result.stdout


def test_a_folder_name_is_not_read_as_markup(jobs_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_folder(tmp_path / "[red]moe")
    assert bench("[red]moe", "--tokens", 1).stdout.count("[red]moe") == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["qwen3-31b"], "qwen3-31b is no folder, no Hugging Face name (owner/model) and no named shape: granite-1b"),
        (["."], "/config.json: No such file"),
        (["qwen3-30b", "--tp", 7], "768 does not divide among 7 ranks"),
        (["--tokens", "4,096"], "--tokens"),
        (["--tokens", "-1"], "--tokens"),
        (["--tokens", ""], "--tokens"),
        (["--chart", "speed.txt"], "--chart takes a file that ends in .svg, .png, .pdf, not 'speed.txt'"),
        (["--op", "sort", "--chart", "speed.svg"], "does not go with --chart"),
        (["--format", "fp4"], "--format takes auto, grid, 16bit, 12bit, fp8-block"),
        (["many", "--format", "grid"], "many: --format grid is for the named shapes"),
        (["gpt-oss-20b", "--format", "mxfp4", "--dtype", "fp16"], "gpt-oss-20b:mxfp4: mxfp4 needs dtype"),
        (["mish"], "mish: unknown activation"),
        (["many"], "many: routing takes 1 to 1024 experts"),
        ([], "needs a GPU"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    model_folder(tmp_path / "mish", hidden_act="mish")
    model_folder(tmp_path / "many", num_local_experts=2000)
    result = bench(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize(("option", "name"), [("--output", "out.json"), ("--chart", "speed.svg")])
def test_an_unwritable_output_stops_before_the_run(jobs_run, tmp_path, option, name):
    result = bench(option, tmp_path / "missing" / name)
    assert (result.exit_code, jobs_run) == (1, [])
    assert name in result.stderr


def test_a_chart_with_no_matplotlib_stops_before_the_run(jobs_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = bench("--chart", tmp_path / "speed.svg")
    assert (result.exit_code, jobs_run, list(tmp_path.iterdir())) == (1, [], [])
    assert "`chart` extra" in result.stderr


def test_a_chart_is_drawn_though_a_cell_failed_and_a_folder_name_stays_text(jobs_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = r"<b>$\moe$&"
    model_folder(tmp_path / name)
    assert bench(name, "--tokens", "1,4,13", "--chart", "speed.svg").exit_code == 1
    assert {name, "mean 2.00x, 1 failed", "slower than stock"} <= set(
        ElementTree.parse("speed.svg").getroot().itertext()
    )


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("name", "tokens", "start"), [("speed.PNG", 4, b"\x89PNG"), ("speed.pdf", 13, b"%PDF")])
def test_a_chart_of_one_cell_has_the_format_of_its_name(jobs_run, tmp_path, name, tokens, start):
    bench("granite-1b", "--tokens", tokens, "--chart", tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.gpu
def test_a_real_run(tmp_path):
    pytest.importorskip("vllm")
    result = bench(model_folder(tmp_path), "--tokens", "1,300", "--stock-backend", "triton", "--json")
    assert result.exit_code == 0, result.stderr
    cells = json.loads(result.stdout)["cells"]
    assert [cell["tokens"] for cell in cells] == [1, 300]
    assert all(0 < cell["ours_error"] < 5e-3 and cell["speedup"] and cell["host_speedup"] for cell in cells)
