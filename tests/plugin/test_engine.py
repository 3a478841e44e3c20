"""vLLM's real engine with no GPU, in each kind of format, against transformers. tests/families has the families."""

from types import SimpleNamespace

import pytest

import no_gpu
from tests.plugin.checkpoints import CASES, Checkpoint
from tests.plugin.folders import converted
from tests.plugin.run_engine import Engines
from tests.plugin.scoring import Scored, assert_as_close_as_bfloat16, gaps, random_prompts
from tiny_model import VOCABULARY, make_tiny_model

JOBS = {
    "qwen3-bf16": ("qwen3_moe", {"dtype": "bfloat16"}),
    "gpt-oss-tp2": ("gpt_oss", {"dtype": "float32", "tensor_parallel_size": 2}),
}

QUANTIZED = ["fp8-block", "awq", "gpt-oss"]
# The job whose folder is converted, and whether it is packed.
CONVERTED = {"qwen3-converted": ("qwen3-bf16", False), "qwen3-packed": ("qwen3-bf16", True)}

pytestmark = pytest.mark.xdist_group("engine")


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    jobs, exact = {}, {}
    for name, (family, options) in JOBS.items():
        exact[name] = make_tiny_model(folder / name, family)
        jobs[name] = _job(exact[name], [60, 45, 3] if name.endswith("bf16") else [20, 3], options)
    for name in QUANTIZED:
        checkpoint = Checkpoint.write(CASES[name], folder / name, layers=2)
        exact[name], jobs[name] = checkpoint.dequantized, _job(checkpoint.folder, [60, 45, 3], {})
    for name, (source, pack) in CONVERTED.items():
        exact[name], jobs[name] = exact[source], jobs[source] | {"model": str(converted(exact[source], pack))}
    with Engines(jobs, "require", folder, on_gpu=False) as running:
        results = running.results()
    return SimpleNamespace(
        exact=exact,
        log=running.log,
        calls={name: result["calls"] for name, result in results.items()},
        scored={name: [Scored(*pair) for pair in result["scored"][0]] for name, result in results.items()},
    )


def _job(model, lengths, options):
    batch = random_prompts(lengths, VOCABULARY), 3
    return {"model": str(model), "batches": [batch], "options": no_gpu.ENGINE_OPTIONS | options}


@pytest.mark.parametrize("name", [*JOBS, *QUANTIZED, *CONVERTED])
def test_every_rank_ran_our_routing_and_experts_in_one_call(engines, name):
    ranks = 2 if name.endswith("tp2") else 1
    assert [set(calls) for calls in engines.calls[name]] == ranks * [{"fused_moe"}]


def test_two_worker_processes_match_transformers_in_float32(engines):
    assert gaps(engines.exact["gpt-oss-tp2"], engines.scored["gpt-oss-tp2"]).max() < 1e-4


@pytest.mark.parametrize("name", ["qwen3-bf16", "qwen3-packed", *QUANTIZED])
def test_bfloat16_is_as_close_to_float32_as_transformers_own_bfloat16(engines, name):
    assert_as_close_as_bfloat16(engines.exact[name], engines.scored[name], fp8_inputs=name == "fp8-block")


def test_a_converted_folder_gives_the_same_log_probabilities(engines):
    assert engines.scored["qwen3-converted"] == engines.scored["qwen3-bf16"]


def test_each_engine_logs_one_summary(engines):
    # vLLM does not repeat a line, and that of the unpacked converted folder is its source's.
    assert engines.log.count("ck-moe runs 2 of 2 MoE layers") == len(engines.calls) - 1
    assert engines.log.count("ck-moe runs 2 of 2 MoE layers, 2 in 12 bits") == 1
    assert all(CASES[name].summary in engines.log for name in QUANTIZED)
