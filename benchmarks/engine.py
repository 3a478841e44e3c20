"""Stock vLLM beside the plugin through the whole engine: Qwen3-30B-A3B's architecture, dummy bf16 weights, one GPU.

vLLM seeds its dummy weights and the prompts are seeded too, so the engines hold the same weights, except that packed
experts are random 12-bit codes of the same size. The router's logits follow each token's random embedding, and replies
are sampled, so tokens spread about evenly over the experts.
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

MODEL: dict[str, Any] = {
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
# VLLM_CK_MOE and VLLM_CK_MOE_PACK
SIDES = {"stock": ("off", "0"), "ck-moe": ("require", "0"), "packed": ("require", "1")}
MEMORY_SHARE = 0.9
DECODE_BATCHES, DECODE_STEPS = (1, 16, 64), 96
PREFILL_BATCH, PREFILL_LENGTH = 16, 1024
DECODE_REPEATS, PREFILL_REPEATS = 3, 9
CACHE_BYTES_PER_LAYER = 64 << 20  # twice the prefill batch


def engine_bytes(layers: int) -> float:
    """Weights and KV cache, then embeddings, activations and graphs."""
    return layers * (1.25e9 + CACHE_BYTES_PER_LAYER) + 7e9


class WeightMemory:
    """vLLM mixes this into its worker."""

    model_runner: Any

    def weight_bytes(self) -> int:
        return int(self.model_runner.model_memory_usage)


def start_llm(folder: str, cache_bytes: int | None, memory_share: float) -> Any:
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
        kv_cache_memory_bytes=cache_bytes,
        enable_extensible_kv_cache=False,
        worker_extension_cls=f"{Path(__file__).stem}.WeightMemory",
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


def memory(llm: Any) -> dict[str, float]:
    return {
        "weights, GiB": llm.collective_rpc("weight_bytes")[0] / 2**30,
        "KV cache, 1,000 tokens": llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens / 1000,
    }


def serve_orders(side: str, orders: Connection) -> None:
    """An engine's process: import at once, then start and measure when told to."""
    os.environ["VLLM_CK_MOE"], os.environ["VLLM_CK_MOE_PACK"] = SIDES[side]
    os.environ["VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"] = "0"  # It would capture our few small graphs twice.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout, which is kept for the results
    from vllm import LLM, envs  # noqa: F401
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    if "VLLM_CK_MOE" not in envs.environment_variables:
        sys.exit("vLLM did not load the plugin: install this package, and leave VLLM_PLUGINS unset")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the engine's own process is stopped too
    llm = start_llm(*orders.recv())
    try:
        orders.send(memory(llm))
        orders.recv()
        orders.send(measure(llm))
    finally:
        llm.llm_engine.engine_core.shutdown()


def compare(folder: str, layers: int, sides: list[str], fixed_cache: bool) -> dict[str, Any]:
    # With one Triton cache, only the first engine spends its 50 s on vLLM's own kernels.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(folder, "triton")))
    context = multiprocessing.get_context("spawn")
    processes, pipes, times, sizes = {}, {}, {}, {}
    try:
        for name in sides:
            pipes[name], theirs = context.Pipe()
            processes[name] = context.Process(target=serve_orders, args=(name, theirs))
            processes[name].start()
            theirs.close()

        import torch

        free, total = torch.cuda.mem_get_info()
        needed = engine_bytes(layers)
        if needed > free:
            sys.exit(f"{layers} layers need {needed / 1e9:.0f} GB, but the GPU has {free / 1e9:.0f} free; try --layers")
        budget = (layers * CACHE_BYTES_PER_LAYER, needed / total) if fixed_cache else (None, MEMORY_SHARE)
        order = sides[::-1]  # Ours go first, so that a fault shows early.
        for group in [order] if fixed_cache and len(sides) * needed <= free else [[name] for name in order]:
            for name in group:
                pipes[name].send((folder, *budget))
            for name in group:
                sizes[name] = pipes[name].recv()
            for name in group:
                pipes[name].send("measure")
                times[name] = pipes[name].recv()
                print(f"{name}: {json.dumps(times[name] | sizes[name])}", file=sys.stderr, flush=True)
                processes[name].join(60)
    except (EOFError, ConnectionError):
        sys.exit("an engine stopped early; its log is above")
    finally:
        for process in processes.values():
            process.terminate()
    return {"gpu": torch.cuda.get_device_name(), "layers": layers, "ms": times, "memory": sizes}


def show(result: dict[str, Any], sides: list[str]) -> None:
    """Each side's figure, then how many times as fast as the first side each other is."""
    base, *others = sides
    print(f"Qwen3-30B-A3B, {result['layers']} layers, dummy bf16 weights, {result['gpu']}")
    print(f"{'':28}", *(f"{name:>10}" for name in sides), *(f"{f'{name} speed-up':>16}" for name in others))
    for case, base_ms in result["ms"][base].items():
        ms = [result["ms"][name][case] for name in sides]
        print(
            f"{f'{case}, ms':28}", *(f"{each:10.2f}" for each in ms), *(f"{base_ms / each:15.2f}x" for each in ms[1:])
        )
    for size in result["memory"][base]:
        print(f"{size:28}", *(f"{result['memory'][name][size]:10.2f}" for name in sides))
    print(json.dumps(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="packed is ck-moe with 12-bit experts")
    parser.add_argument(
        "--fixed-cache",
        action="store_true",
        help=f"a small KV cache, in place of what is left of {MEMORY_SHARE} of the GPU; "
        "with few layers, the engines then start together",
    )
    options = parser.parse_args()
    if options.layers < 1:
        parser.error("--layers must be at least 1")
    sides = [name for name in SIDES if name in options.sides]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL | {"num_hidden_layers": options.layers}))
        show(compare(folder, options.layers, sides, options.fixed_cache), sides)


if __name__ == "__main__":
    main()
