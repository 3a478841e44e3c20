"""A published model behind `vllm serve` with no GPU, on interpreted kernels, against transformers in float32."""

import math
import os
from types import SimpleNamespace
from unittest import mock

import pytest
from huggingface_hub import snapshot_download

import no_gpu
from generate import DEFAULT_MODEL as GRANITE
from tests.families.support_table import assert_gap_as_claimed
from tests.plugin.scoring import gaps
from tests.plugin.server import Server

pytestmark = pytest.mark.xdist_group("granite")

LAYERS = 24
# Over 16 tokens, so that the prompt takes the grouped kernels. The reply's second token takes the one-kernel form.
PROMPT = "The capital of Italy is Rome. The capital of Spain is Madrid. The capital of France is Paris"
# For /collective_rpc, and to spare the engine's process its own import of vLLM.
ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
ARGUMENTS = [
    *("--dtype", "float32", "--enforce-eager", "--max-model-len", "64", "--max-num-seqs", "1"),
    *("--kv-cache-memory-bytes", str(64 << 20), "--worker-extension-cls", "tests.plugin.run_engine.KernelCounter"),
]


class PatientServer(Server):
    request_seconds = 900


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    snapshot_download(GRANITE)  # here, so that a failed download is not taken for a server that will not start
    with mock.patch.dict(os.environ, no_gpu.environment() | ENVIRONMENT):
        server = PatientServer(GRANITE, "require", ARGUMENTS, tmp_path_factory.mktemp("granite"))
    with server:
        server.wait_until_ready()
        prompt, _ = server.client.tokenize(PROMPT, special_tokens=True)
        server.client.request("/collective_rpc", {"method": "count_kernel_calls"})
        (scored,) = server.score([prompt], 2)
        calls = server.client.request("/collective_rpc", {"method": "kernel_calls"})["results"]
    # Only now, so that the two copies of the model are never in memory together.
    measured = gaps(GRANITE, [scored])
    return SimpleNamespace(answer=scored.logprobs[len(prompt) - 2], calls=calls, log=server.log, gaps=measured)


def test_our_kernels_ran_every_layer_in_both_steps(served):
    assert f"ck-moe runs {LAYERS} of {LAYERS} MoE layers" in served.log
    assert served.calls == [{"fused_moe": 2 * LAYERS}]


def test_the_model_expects_the_prompts_last_word(served):
    assert math.exp(served.answer) > 0.5


def test_log_probabilities_match_transformers(served):
    assert served.gaps.max() < 1e-4


def test_the_documented_gap_is_the_measured_one(served):
    assert_gap_as_claimed("Mean", "Gap", served.gaps.mean().item(), "A published model")
    assert_gap_as_claimed("Worst", "Gap", served.gaps.max().item(), "A published model")
