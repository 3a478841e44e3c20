"""Scoring through a real `vllm serve` with no GPU, against the model in float32."""

import pytest
import torch

from tests.compare.trained import Model
from tests.conftest import HAS_GPU
from tests.plugin.server import Server
from vllm_ck_moe.compare.scoring import PHASES, cut_passages, score

# It makes two passages, and decode batches of one and two. Interpreted, each step takes a second.
TEXT = "ananaona"
ARGUMENTS = [
    *("--enforce-eager", "--dtype", "float32", "--max-model-len", "6", "--max-num-batched-tokens", "64"),
    *("--max-num-seqs", "4", "--kv-cache-memory-bytes", str(32 << 20)),
]


@pytest.mark.skipif(HAS_GPU, reason="test_gpu_accuracy.py does this on the GPU")
def test_both_phases_give_each_token_of_the_text_its_own_log_probability(tmp_path):
    model = Model.untrained(torch.device("cpu"), hidden=64, intermediate=32, experts=8)
    for name, tensor in model.weights.items():
        tensor *= 4 if ".experts." in name else 1  # up to the clamp
    exact = model.save(tmp_path / "model")
    with Server(tmp_path / "model", "require", ARGUMENTS, tmp_path) as server:
        server.wait_until_ready()
        passages = cut_passages(server.client, TEXT, 4)
        scored = score(server.client, passages)
    assert [bytes(passage).decode() for passage in passages] == ["anana", "ona"]
    assert "ck-moe runs 2 of 2 MoE layers" in server.log
    expected = exact.scores(passages)
    assert min(exact.clamped.values()) > 0.05
    for phase in PHASES:
        assert scored.phases[phase].keys() == expected.keys()
        for place, (logprob, best) in expected.items():
            assert scored.phases[phase][place] == (pytest.approx(logprob, abs=1e-4), best)
