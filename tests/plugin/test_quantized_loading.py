"""Each format from a checkpoint on disk through vLLM's loader, against the weights that its own library reads back."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from vllm.utils.math_utils import round_up

from tests.plugin.bare_layer import assert_as_promised
from tests.plugin.checkpoints import CASES
from tests.plugin.loaded_model import LoadedModel, engine_config
from tests.plugin.run_rank import RANKS
from vllm_ck_moe.report import describe_layer

pytestmark = pytest.mark.xdist_group("checkpoints")

ROOT = Path(__file__).parents[2]
LAYOUTS = {
    "tp2": ({"tensor_parallel_size": RANKS}, list(CASES)),
    "ep2": ({"tensor_parallel_size": RANKS, "enable_expert_parallel": True}, ["online-fp8", "awq", "gpt-oss"]),
    "dp2-ep": ({"data_parallel_size": RANKS, "enable_expert_parallel": True}, ["fp8-block", "int4-zeros", "gpt-oss"]),
}
PARALLEL = [(layout, name) for layout, (_, names) in LAYOUTS.items() for name in names]


@pytest.mark.usefixtures("config")
@pytest.mark.parametrize("name", CASES)
def test_alone(checkpoints, name):
    checkpoint, case = checkpoints(name), CASES[name]
    model = LoadedModel.of(engine_config(checkpoint.folder, **case.options))
    assert type(model.layer.quant_method).__name__ == case.method
    assert case.summary in describe_layer(model.runner).detail
    x, logits = model.inputs()
    output, calls = model.traced(x, logits)
    assert calls == ["fused_moe"]
    assert_as_promised(output, checkpoint.expected(x, logits))

    experts = model.layer.quant_method.weights.experts()
    weights = 3 * case.experts * case.hidden * round_up(case.intermediate, 32)
    held = sum(stack.untyped_storage().nbytes() for stack in (experts.w13, experts.w2))
    assert 8 * held == weights * experts.scheme.bits


@pytest.mark.usefixtures("config")
@pytest.mark.parametrize("name", ["fp8-block", "online-fp8", "int8", "int4-zeros", "gptq", "awq", "gpt-oss"])
def test_dummy_weights_give_finite_outputs(checkpoints, name):
    model = LoadedModel.of(engine_config(checkpoints(name).folder, load_format="dummy", **CASES[name].options))
    output, calls = model.traced(*(rows[:1] for rows in model.inputs()))
    assert calls == ["fused_moe"]
    assert output.isfinite().all()


@pytest.fixture(scope="module")
def ranks(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    jobs = {
        f"{layout} {name}": {
            "model": str(checkpoints(name).folder),
            "options": CASES[name].options | LAYOUTS[layout][0],
        }
        for layout, name in PARALLEL
    }
    (folder / "jobs.json").write_text(json.dumps(jobs))
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        options = {"cwd": ROOT, "env": os.environ | {"OMP_NUM_THREADS": "1"}, "stdout": log, "stderr": log}
        command = [sys.executable, "-m", "tests.plugin.run_rank", str(folder)]
        processes = [stack.enter_context(subprocess.Popen([*command, str(rank)], **options)) for rank in range(RANKS)]
        for process in processes:
            stack.callback(process.kill)
        assert all(process.wait(900) == 0 for process in processes), (folder / "log").read_text()[-8000:]
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize(("layout", "name"), PARALLEL)
def test_two_ranks(checkpoints, ranks, layout, name):
    for results in ranks:
        x, logits, output, calls = results[f"{layout} {name}"]
        assert calls == ["fused_experts" if layout == "dp2-ep" else "fused_moe"]
        assert_as_promised(output, checkpoints(name).expected(x, logits))
