"""`vllm serve` on a GPU, with torch.compile and CUDA graphs: ours beside stock, both against transformers."""

import json

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tests.plugin.logs import assert_ran_warmed_up, plugin_lines
from tests.plugin.scoring import gaps, random_prompts
from tests.plugin.server import Server
from tiny_model import VOCABULARY, make_tiny_model

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 32, "num_experts_per_tok": 4}
ARGUMENTS = [
    *("--attention-backend", "TRITON_ATTN", "--max-model-len", "1024", "--no-enable-prefix-caching"),
    *("--max-num-seqs", "64", "--max-num-batched-tokens", "2048"),
    *("--gpu-memory-utilization", "0.05", "--kv-cache-memory-bytes", str(256 << 20)),
    *("--compilation-config", json.dumps({"cudagraph_capture_sizes": [1, 4, 16, 64]})),
    # Not "error": some of vLLM's own kernels compile on first use, and only ours are on trial.
    *("--jit-monitor-mode", "warn"),
]
# Prompt lengths of one batch, and the tokens to generate. Batches of 3, 11 and 40 leave padding rows in their graphs.
REQUESTS = {
    "decode": [([2], 256), ([2] * 3, 128), ([2] * 11, 96), ([2] * 40, 64), ([2] * 64, 48)],
    "prefill": [([7], 1), ([33], 1), ([100], 1), ([300], 1), ([700], 1), ([1000] * 6, 1)],
}


def _make_model(folder):
    make_tiny_model(folder, "qwen3_moe", initializer_range=0.04, **SIZES)
    words = models.WordLevel({f"t{token}": token for token in range(VOCABULARY)}, unk_token="t0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
    return folder


def _score(server, batches):
    prompts = (random_prompts(lengths, VOCABULARY, seed) for seed, (lengths, _) in enumerate(batches))
    return [row for batch, (_, new) in zip(prompts, batches, strict=True) for row in server.score(batch, new)]


def test_serving_is_as_accurate_as_stock(tmp_path):
    model = _make_model(tmp_path / "model")
    with Server(model, "require", ARGUMENTS, tmp_path) as ours, Server(model, "off", ARGUMENTS, tmp_path) as stock:
        scored = {}
        for server in (ours, stock):
            server.wait_until_ready()
            scored[server] = {phase: _score(server, batches) for phase, batches in REQUESTS.items()}

    print("", *plugin_lines(ours.log), sep="\n")
    ratios = []
    for phase in REQUESTS:
        our_gaps, stock_gaps = (gaps(model, scored[server][phase]) for server in (ours, stock))
        print(
            f"{phase}, {len(our_gaps)} tokens: mean log-probability gap to transformers in float32 is "
            f"{our_gaps.mean():.5f} with ck-moe and {stock_gaps.mean():.5f} with stock"
        )
        ratios.append(our_gaps.mean() / stock_gaps.mean())
    assert all(ratio <= 1.5 for ratio in ratios), ratios

    assert_ran_warmed_up(ours.log)
    assert "ck-moe runs" not in stock.log
