"""Stock vLLM beside the plugin through the whole engine: Qwen3-30B-A3B's architecture, dummy bf16 weights, one GPU.

vLLM seeds its dummy weights and the prompts are seeded too, so both engines hold the same weights. The router's logits
follow each token's random embedding, and replies are sampled, so tokens spread about evenly over the experts.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 4096,
}
MODES = {"stock": "off", "ck-moe": "require"}
DECODE_BATCHES, DECODE_STEPS = (1, 16, 64), 96
PREFILL_BATCH, PREFILL_LENGTH = 16, 1024
DECODE_REPEATS, PREFILL_REPEATS = 3, 9
CACHE_BYTES_PER_LAYER = 64 << 20  # twice the prefill batch


def engine_bytes(layers: int) -> float:
    """Weights and KV cache, then embeddings, activations and graphs."""
    return layers * (1.25e9 + CACHE_BYTES_PER_LAYER) + 7e9


def start_llm(folder: str, layers: int, memory_share: float) -> Any:
    from vllm import LLM

    return LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        attention_backend="TRITON_ATTN",
        enable_prefix_caching=False,
        max_model_len=2048,
        max_num_seqs=max(DECODE_BATCHES),
        max_num_batched_tokens=PREFILL_BATCH * PREFILL_LENGTH,
        gpu_memory_utilization=memory_share,
        kv_cache_memory_bytes=layers * CACHE_BYTES_PER_LAYER,
        compilation_config={"cudagraph_capture_sizes": list(DECODE_BATCHES)},
    )


def measure(llm: Any) -> dict[str, float]:
    """Milliseconds, each the median of several runs after a short one that is not timed."""
    from vllm import SamplingParams

    rng = random.Random(0)

    def seconds(batch: int, length: int, steps: int) -> float:
        prompts = [{"prompt_token_ids": rng.sample(range(150_000), length)} for _ in range(batch)]
        start = time.perf_counter()
        llm.generate(prompts, SamplingParams(temperature=1, max_tokens=steps, ignore_eos=True), use_tqdm=False)
        return time.perf_counter() - start

    def step_ms(batch: int, length: int, steps: int, repeats: int) -> float:
        seconds(batch, length, min(steps, 8))
        return 1e3 * statistics.median(seconds(batch, length, steps) for _ in range(repeats)) / steps

    times = {f"decode step, batch {batch}": step_ms(batch, 4, DECODE_STEPS, DECODE_REPEATS) for batch in DECODE_BATCHES}
    prefill = step_ms(PREFILL_BATCH, PREFILL_LENGTH, 1, PREFILL_REPEATS)
    return times | {f"prefill, {PREFILL_BATCH} x {PREFILL_LENGTH}": prefill}


def serve_orders(mode: str, orders: Connection) -> None:
    """An engine's process: import at once, then start and measure when told to."""
    os.environ["VLLM_CK_MOE"] = mode
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout, which is kept for the results
    from vllm import LLM, envs  # noqa: F401
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    if "VLLM_CK_MOE" not in envs.environment_variables:
        sys.exit("vLLM did not load the plugin: install this package, and leave VLLM_PLUGINS unset")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the engine's own process is stopped too
    llm = start_llm(*orders.recv())
    try:
        orders.send("ready")
        orders.recv()
        orders.send(measure(llm))
    finally:
        llm.llm_engine.engine_core.shutdown()


def compare(folder: str, layers: int) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    processes, pipes, times = {}, {}, {}
    try:
        for name, mode in MODES.items():
            pipes[name], theirs = context.Pipe()
            processes[name] = context.Process(target=serve_orders, args=(mode, theirs))
            processes[name].start()
            theirs.close()

        import torch

        free, total = torch.cuda.mem_get_info()
        needed = engine_bytes(layers)
        if needed > free:
            sys.exit(f"{layers} layers need {needed / 1e9:.0f} GB, but the GPU has {free / 1e9:.0f} free; try --layers")
        # Ours goes first, so that a fault shows early.
        for group in [["ck-moe", "stock"]] if 2 * needed <= free else [["ck-moe"], ["stock"]]:
            for name in group:
                pipes[name].send((folder, layers, needed / total))
            for name in group:
                pipes[name].recv()
            for name in group:
                pipes[name].send("measure")
                times[name] = pipes[name].recv()
                print(f"{name}: {json.dumps(times[name])}", file=sys.stderr, flush=True)
                processes[name].join(60)
    except (EOFError, ConnectionError):
        sys.exit("an engine stopped early; its log is above")
    finally:
        for process in processes.values():
            process.terminate()
    return {"gpu": torch.cuda.get_device_name(), "layers": layers, "ms": times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48, help="with fewer, both engines may fit and start together")
    layers = parser.parse_args().layers
    if layers < 1:
        parser.error("--layers must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL | {"num_hidden_layers": layers}))
        result = compare(folder, layers)

    print(f"Qwen3-30B-A3B, {layers} layers, dummy bf16 weights, {result['gpu']}")
    print(f"{'':24}{'stock ms':>10}{'ck-moe ms':>11}{'speed-up':>10}")
    for case, stock in result["ms"]["stock"].items():
        ours = result["ms"]["ck-moe"][case]
        print(f"{case:24}{stock:10.2f}{ours:11.2f}{stock / ours:9.2f}x")
    print(json.dumps(result))


if __name__ == "__main__":
    main()
