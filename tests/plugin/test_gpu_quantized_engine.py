"""Quantized models on a GPU, with torch.compile and CUDA graphs: ours beside stock, both against transformers."""

from dataclasses import replace

import pytest

from tests.plugin.checkpoints import CASES, Checkpoint
from tests.plugin.logs import assert_ran_warmed_up, plugin_lines
from tests.plugin.run_engine import Engines
from tests.plugin.scoring import Scored, gaps, random_prompts
from tiny_model import VOCABULARY

pytestmark = pytest.mark.gpu

OPTIONS = {
    "attention_backend": "TRITON_ATTN",
    "max_model_len": 1024,
    "enable_prefix_caching": False,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 2048,
    "gpu_memory_utilization": 0.03,
    "kv_cache_memory_bytes": 256 << 20,
    "compilation_config": {"cudagraph_capture_sizes": [1, 4, 16, 64]},
    "jit_monitor_mode": "warn",
}
# Prompt lengths of one batch, and the tokens to generate. Batches of 3 and 40 leave padding rows in their graphs.
PHASES = {
    "decode": [([2], 200), ([2] * 3, 100), ([2] * 16, 64), ([2] * 40, 32)],
    "prefill": [([33], 1), ([100], 1), ([300], 1), ([1000] * 3, 1)],
}


def _mean_gaps(checkpoint, result):
    batches, means = iter(result["scored"]), {}
    for phase, requests in PHASES.items():
        scored = [Scored(*pair) for _ in requests for pair in next(batches)]
        means[phase] = gaps(checkpoint.dequantized, scored).mean().item()
    return means


@pytest.mark.parametrize("name", ["fp8-block", "int4", "gpt-oss"])
def test_the_engine_is_as_accurate_as_stock(tmp_path, name):
    case = replace(CASES[name], hidden=512, intermediate=256, experts=16)
    checkpoint = Checkpoint.write(case, tmp_path / "model", layers=2, initializer_range=0.04)
    batches = [(random_prompts(lengths, VOCABULARY), new) for phase in PHASES.values() for lengths, new in phase]
    jobs = {name: {"model": str(checkpoint.folder), "batches": batches, "options": OPTIONS}}
    with Engines(jobs, "require", tmp_path) as ours, Engines(jobs, "off", tmp_path) as stock:
        our_result = ours.results(480)[name]
        our_gaps = _mean_gaps(checkpoint, our_result)
        print(*plugin_lines(ours.log), f"{name}: mean log-probability gap with ck-moe {our_gaps}", sep="\n")
        stock_result = stock.results(120)[name]
    stock_gaps = _mean_gaps(checkpoint, stock_result)
    print(f"{name}: mean log-probability gap with stock {stock_gaps}")

    assert all(our_gaps[phase] <= 1.5 * stock_gaps[phase] for phase in PHASES)
    assert [set(calls) for calls in our_result["calls"] + stock_result["calls"]] == [{"fused_moe"}, set()]
    assert case.summary in ours.log
    assert_ran_warmed_up(ours.log)
