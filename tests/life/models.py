"""Tiny models, and the engine options that the GPU tests share.

Engines write their own models, so the tests can start them before anything slow has been imported.
"""

import random
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

VOCABULARY = 256
# What the start-up summary says of each.
FORMATS = {"bf16": "bfloat16;", "12-bit": "bfloat16 in 12 bits", "fp8": "fp8 weights in 128 x 128 blocks"}
GPU_OPTIONS = {
    "attention_backend": "TRITON_ATTN",
    "max_model_len": 2049,
    "max_num_batched_tokens": 4096,
    "max_num_seqs": 16,
    "enable_prefix_caching": False,
    "gpu_memory_utilization": 0.02,
    "kv_cache_memory_bytes": 64 << 20,
}


def model_in(folder, format="bf16", seed=0, hidden=512, intermediate=256, experts=16):
    """The arguments of `written`. A 12-bit model is packed as it loads."""
    sizes = {"hidden": hidden, "intermediate": intermediate, "experts": experts}
    return {"folder": str(folder), "fp8": format == "fp8", "seed": seed, **sizes}


def written(folder, fp8, seed, hidden, intermediate, experts):
    """The model's own folder, which the first process to ask for it fills."""
    from tiny_model import make_tiny_model

    path = Path(folder, f"{'fp8' if fp8 else 'bf16'}-{seed}")
    common = {"initializer_range": hidden**-0.5, "vocab_size": VOCABULARY}
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            return str(path)
        if fp8:
            from tests.plugin.checkpoints import CASES, Checkpoint

            case = replace(CASES["fp8-block"], hidden=hidden, intermediate=intermediate, experts=experts)
            Checkpoint.write(case, path, seed, layers=2, **common)
        else:
            sizes = {"hidden_size": hidden, "moe_intermediate_size": intermediate, "num_experts": experts}
            make_tiny_model(path, seed=seed, **sizes, **common)
    return str(path)


def prompts_of(*lengths):
    draw = random.Random(0)
    return [draw.choices(range(1, VOCABULARY), k=length) for length in lengths]
