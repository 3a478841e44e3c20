"""Two tiny models in each weight format, and the engine options that the GPU tests share."""

from dataclasses import replace

from tests.plugin.checkpoints import CASES, Checkpoint
from tiny_model import make_tiny_model

# What the start-up summary says of each.
FORMATS = {"bf16": "bfloat16;", "12-bit": "bfloat16 in 12 bits", "fp8": CASES["fp8-block"].summary}
GPU_SIZES = {"hidden": 512, "intermediate": 256, "experts": 16}
GPU_OPTIONS = {
    "attention_backend": "TRITON_ATTN",
    "max_model_len": 2049,
    "max_num_batched_tokens": 4096,
    "max_num_seqs": 16,
    "enable_prefix_caching": False,
    "gpu_memory_utilization": 0.02,
    "kv_cache_memory_bytes": 64 << 20,
}


def write_model(folder, format="bf16", seed=0, *, hidden, intermediate, experts):
    """Returns the folder, which the 16-bit formats share."""
    path, spread = folder / f"{'fp8' if format == 'fp8' else 'bf16'}-{seed}", {"initializer_range": hidden**-0.5}
    if path.exists():
        return path
    if format == "fp8":
        case = replace(CASES["fp8-block"], hidden=hidden, intermediate=intermediate, experts=experts)
        return Checkpoint.write(case, path, seed, layers=2, **spread).folder
    sizes = {"hidden_size": hidden, "moe_intermediate_size": intermediate, "num_experts": experts}
    return make_tiny_model(path, seed=seed, **sizes, **spread)
