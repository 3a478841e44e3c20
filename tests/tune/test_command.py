"""`ck-moe tune` as users call it."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from typer.testing import CliRunner

import ck_moe
from ck_moe import tables
from ck_moe.launch import describe
from tests.conftest import HAS_GPU
from vllm_ck_moe.bench.shapes import NAMED_SHAPES, Job
from vllm_ck_moe.bench.target import Target
from vllm_ck_moe.cli import app
from vllm_ck_moe.tune.builder import building

TUNE = [sys.executable, "-c", "from vllm_ck_moe.cli import app; app()", "tune"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("qwen3-30b --budget soon", "--budget takes a time such as 90s, 2m or 1h, not 'soon'"),
        ("qwen3-30b --budget 0m", "--budget takes a time"),
        ("qwen3-30b --tokens 4,096", "--tokens takes positive whole numbers"),
        ("qwen3-30b --format grid", "--format takes 16bit, 12bit, fp8-block"),
        ("qwen3-30b --tp 7", "qwen3-30b: "),
        ("qwen3-30b --ep", "is a named shape, which does not go with --ep"),
        ("qwen3-30b --budgte 5m", "--budgte is no option of tune"),
        ("qwen30b", "no named shape: granite-1b, qwen3-30b"),
        ("some/model --format int4", "--format is for named shapes"),
        ("--quantization fp8 some/model", "name the model first"),
        *([] if HAS_GPU else [("qwen3-30b --budget 1.5M", "tune needs a GPU")]),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(own_tables, arguments, cause):
    result = CliRunner().invoke(app, ["tune", *arguments.split()], catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert not list(own_tables.iterdir())


def test_a_models_table_has_the_name_that_its_server_reads(tmp_path, monkeypatch):
    pytest.importorskip("vllm")
    from transformers import AutoConfig

    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    sizes = {"num_hidden_layers": 4, "head_dim": 128, "first_k_dense_replace": 0, "n_shared_experts": 2}
    sizes |= {"dtype": "bfloat16", "quantization_config": fp8}
    AutoConfig.for_model("glm4_moe", architectures=["Glm4MoeForCausalLM"], **sizes).save_pretrained(tmp_path)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with building(str(tmp_path), 2, []) as wait:
        (found,) = wait()
    # The cut between the ranks falls inside a block of scales.
    assert tables.table_name(found.problem).endswith("-fp8_64x128_128x64_a8-e128-k8-h4096-i704.json")
    assert (found.routing.scoring, found.routing.bias.dtype) == ("sigmoid", torch.float32)
    assert found.launches(100)


def test_a_build_passes_on_its_error_and_one_that_is_not_awaited_is_ended(tmp_path):
    children = set(multiprocessing.active_children())
    with building(str(tmp_path), None, []) as wait, pytest.raises(ValueError, match=r"config\.json"):
        wait()
    with building(str(tmp_path), None, []):
        assert set(multiprocessing.active_children()) - children
    assert set(multiprocessing.active_children()) <= children


@pytest.mark.gpu
def test_a_killed_run_leaves_a_table_and_the_next_carries_on(own_tables, device):
    command = [*TUNE, "granite-1b", "--tokens", "1,64,1000", "--jobs", "6", "--json"]
    problem = Target.of_job(Job("", NAMED_SHAPES["granite-1b"]), describe(device)).problem
    path = own_tables / tables.table_name(problem)
    with subprocess.Popen(command, start_new_session=True, env=os.environ | {"TMPDIR": str(own_tables)}) as first:
        while not path.with_suffix(".progress").exists() and first.poll() is None:
            time.sleep(0.05)
        os.killpg(first.pid, signal.SIGKILL)
    assert tables.read_table(path, problem)
    before = sum(len(row["tried"]) for row in json.loads(path.with_suffix(".progress").read_text())["tokens"].values())

    (table,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["tables"]
    assert [row["up_to"] for row in table["rows"]] == [1, 64, 1024]
    assert before > 0
    assert sum(row["tried"] for row in table["rows"]) >= before + len(table["trials"]) > before
    assert ck_moe.plan_source(problem) == f"table {table['table']}"
