"""vLLM's real engine with no GPU, on tiny models, against transformers."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.plugin.scoring import Scored, gaps, random_prompts, score_with_transformers
from tiny_model import VOCABULARY, make_tiny_model

ROOT = Path(__file__).parents[2]
# In bfloat16 a near-tie in the router changes the result, so most runs are in float32, where the match is close.
EXACT = {"dtype": "float32"}
JOBS = {
    "qwen3-bf16": ("qwen3_moe", {"dtype": "bfloat16"}),
    "glm4-unaligned-shared-grouped": ("glm4_moe", EXACT),
    "qwen2-transformers-backend": ("qwen2_moe", EXACT),
    "granite": ("granitemoe", EXACT),
    "gpt-oss-tp2": ("gpt_oss", EXACT | {"tensor_parallel_size": 2}),
}

pytestmark = pytest.mark.xdist_group("engine")


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    jobs = {
        name: {
            "model": str(make_tiny_model(folder / name, family)),
            "prompts": random_prompts([60, 45, 3] if name.endswith("bf16") else [20, 3], VOCABULARY),
            "options": options,
        }
        for name, (family, options) in JOBS.items()
    }
    exchange = folder / "jobs.json"
    exchange.write_text(json.dumps(jobs))
    environment = os.environ | {"VLLM_CK_MOE": "require", "OMP_NUM_THREADS": "1", "VLLM_CACHE_ROOT": str(folder)}
    command = [sys.executable, "-m", "tests.plugin.run_engine", str(exchange)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-6000:]
    results = json.loads(exchange.read_text())
    return SimpleNamespace(
        folder=folder,
        log=done.stdout + done.stderr,
        calls={name: result["calls"] for name, result in results.items()},
        scored={name: [Scored(*pair) for pair in result["scored"]] for name, result in results.items()},
    )


@pytest.mark.parametrize("name", JOBS)
def test_every_rank_ran_our_routing_and_experts_in_one_call(engines, name):
    ranks = JOBS[name][1].get("tensor_parallel_size", 1)
    assert [set(calls) for calls in engines.calls[name]] == ranks * [{"fused_moe"}]


@pytest.mark.parametrize("name", [name for name in JOBS if not name.endswith("bf16")])
def test_float32_matches_transformers(engines, name):
    assert gaps(engines.folder / name, engines.scored[name]).max() < 1e-4


def test_bfloat16_is_as_close_to_float32_as_transformers_own_bfloat16(engines):
    folder, scored = engines.folder / "qwen3-bf16", engines.scored["qwen3-bf16"]
    theirs = score_with_transformers(folder, [sequence.tokens for sequence in scored], torch.bfloat16)
    # The median, because so few tokens let one flipped near-tie decide the mean.
    assert gaps(folder, scored).median() <= 1.5 * gaps(folder, theirs).median()


def test_each_engine_logs_one_summary(engines):
    assert engines.log.count("ck-moe runs 2 of 2 MoE layers") == len(JOBS)
