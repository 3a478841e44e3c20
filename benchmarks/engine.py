"""Stock vLLM beside the plugin in `vllm bench latency`: Qwen3-30B-A3B's architecture, dummy weights, one GPU.

vLLM seeds its dummy weights and the prompts are seeded too, so the engines hold the same weights, except that packed
experts are random 12-bit codes of the same size. The embeddings are enlarged so that the router's logits follow them,
and replies are sampled, so tokens spread about evenly over the experts.

Start-up excludes importing vLLM. The engines share compile caches, which start empty unless TRITON_CACHE_DIR and
VLLM_CACHE_ROOT name others: what one engine has compiled, a later one finds.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from engine_side import Case, serve_orders

from vllm_ck_moe.bench.timing import gpu_lock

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
LAYER_BYTES = {"16bit": 1.25e9, "fp8-block": 0.625e9}
MEMORY_SHARE = 0.9
DECODE_BATCHES, DECODE_PROMPT, DECODE_STEPS, DECODE_REPEATS = (1, 16, 64), 4, 128, 3
PREFILL = Case(batch=16, prompt=1024, steps=1, repeats=9)
CACHE_BYTES_PER_LAYER = 64 << 20  # twice the prefill batch


def model_config(layers: int, format: str) -> dict[str, Any]:
    config = MODEL | {"num_hidden_layers": layers}
    if format == "fp8-block":
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": [f"model.layers.{layer}.mlp.gate" for layer in range(layers)],
        }
    return config


def engine_bytes(layers: int, format: str) -> float:
    """Weights and KV cache, then embeddings, activations and graphs."""
    return layers * (LAYER_BYTES[format] + CACHE_BYTES_PER_LAYER) + 7e9


def engine_options(folder: str, asked: argparse.Namespace, memory_share: float) -> list[str]:
    options = [
        f"--model={folder}",
        "--load-format=dummy",
        "--skip-tokenizer-init",
        "--attention-backend=TRITON_ATTN",
        "--no-enable-prefix-caching",
        "--max-model-len=2048",
        f"--max-num-seqs={max(PREFILL.batch, *asked.batches)}",
        f"--max-num-batched-tokens={PREFILL.batch * PREFILL.prompt}",
        f"--gpu-memory-utilization={memory_share}",
        "--no-enable-extensible-kv-cache",
        "--cudagraph-capture-sizes",
        *map(str, sorted({DECODE_PROMPT, *asked.batches})),
    ]
    if asked.fixed_cache:
        options.append(f"--kv-cache-memory-bytes={asked.layers * CACHE_BYTES_PER_LAYER}")
    if asked.format == "fp8-block":
        options.append("--linear-backend=cutlass")  # DeepGEMM would compile the attention's GEMMs for many batch sizes.
    return options + asked.vllm_options


def cases(batches: list[int]) -> dict[str, Case]:
    decode = {
        f"decode step, batch {batch}": Case(batch, DECODE_PROMPT, DECODE_STEPS, DECODE_REPEATS) for batch in batches
    }
    return decode | {f"prefill, {PREFILL.batch} x {PREFILL.prompt}": PREFILL}


def compare(folder: str, sides: list[str], asked: argparse.Namespace) -> dict[str, Any]:
    # With one Triton cache, only the first engine spends its 50 s on vLLM's own kernels.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(folder, "triton")))
    os.environ.setdefault("VLLM_CACHE_ROOT", str(Path(folder, "vllm")))
    os.environ["VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"] = "0"  # It would capture our few small graphs twice.
    context = multiprocessing.get_context("spawn")
    processes, pipes, results = {}, {}, {}
    try:
        for name in sides:
            pipes[name], theirs = context.Pipe()
            variables = dict(zip(("VLLM_CK_MOE", "VLLM_CK_MOE_PACK"), SIDES[name], strict=True))
            processes[name] = context.Process(
                target=serve_orders, args=(variables, Path(folder, f"{name}.log"), theirs)
            )
            processes[name].start()
            theirs.close()

        free, total = torch.cuda.mem_get_info()
        needed = engine_bytes(asked.layers, asked.format)
        if needed > free:
            sys.exit(f"an engine needs {needed / 1e9:.0f} GB, but the GPU has {free / 1e9:.0f} free; try --layers")
        options = engine_options(folder, asked, needed / total if asked.fixed_cache else MEMORY_SHARE)
        order = sides[::-1]  # Ours go first, so that a fault shows early.
        for group in [order] if asked.fixed_cache and len(sides) * needed <= free else [[name] for name in order]:
            print(f"starting {' and '.join(group)}: {' '.join(options)}", file=sys.stderr, flush=True)
            # The locks are taken here, as an engine's forked process would never let go of one.
            with gpu_lock(exclusive=False):
                for name in group:
                    pipes[name].send(options)
                for name in group:
                    pipes[name].recv()
            with gpu_lock(exclusive=True):
                for name in group:
                    pipes[name].send(cases(asked.batches))
                    results[name] = pipes[name].recv()
                    print(f"{name}: {json.dumps(results[name])}", file=sys.stderr, flush=True)
                    processes[name].join(60)
    except (EOFError, ConnectionError):
        sys.exit("an engine stopped early; its log is above")
    finally:
        for process in processes.values():
            process.terminate()
    setup = {"gpu": torch.cuda.get_device_name(), "layers": asked.layers, "format": asked.format, "options": options}
    return setup | {"sides": {name: results[name] for name in sides}}


def show(result: dict[str, Any]) -> None:
    """Each side's figure, then how many times as fast as the first side each other is."""
    sides = result["sides"]
    base, *others = sides
    print(f"Qwen3-30B-A3B, {result['layers']} layers, dummy {result['format']} weights, {result['gpu']}")
    print(f"{'':28}", *(f"{name:>10}" for name in sides), *(f"{f'{name} speed-up':>16}" for name in others))
    for case, base_ms in sides[base]["ms"].items():
        ms = [side["ms"][case] for side in sides.values()]
        print(
            f"{f'{case}, ms':28}", *(f"{each:10.2f}" for each in ms), *(f"{base_ms / each:15.2f}x" for each in ms[1:])
        )
    for fact in sides[base]["facts"]:
        print(f"{fact:28}", *(f"{side['facts'][fact]:10.2f}" for side in sides.values()))
    for name, side in sides.items():
        for line in side["log"]:
            print(f"{name} logged: {line}")
    print(json.dumps(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--format", choices=LAYER_BYTES, default="16bit")
    parser.add_argument("--sides", nargs="+", choices=SIDES, help="packed is ck-moe with 16bit experts in 12 bits")
    parser.add_argument("--batches", nargs="+", type=int, default=DECODE_BATCHES, help="to decode at")
    parser.add_argument(
        "--fixed-cache",
        action="store_true",
        help=f"a small KV cache, in place of what is left of {MEMORY_SHARE} of the GPU; "
        "the engines then start together if they fit",
    )
    parser.add_argument("vllm_options", nargs="*", help="after --: more engine options for vllm bench latency")
    asked = parser.parse_args()
    if min(asked.layers, *asked.batches) < 1:
        parser.error("--layers and --batches must be at least 1")
    possible = [name for name in SIDES if name != "packed" or asked.format == "16bit"]
    if not set(asked.sides or possible) <= set(possible):
        parser.error("only --format 16bit can be packed")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model_config(asked.layers, asked.format)))
        show(compare(folder, [name for name in possible if name in (asked.sides or possible)], asked))


if __name__ == "__main__":
    main()
