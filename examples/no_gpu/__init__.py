"""Runs vLLM's real engine from its CUDA wheel on a machine with no GPU, with Triton interpreted.

This is for the example and the tests. It is not installed, and does nothing until it is selected.
"""

import atexit
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
ENGINE_OPTIONS = {
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 32 << 20,
}


def platform_class() -> str:
    return "no_gpu.platform.NoGpuPlatform"


@functools.cache
def _folders() -> list[str]:
    # vLLM finds platforms only by entry point, so one is declared in a folder that lasts as long as the process.
    site = Path(tempfile.mkdtemp(prefix="no-gpu-"))
    atexit.register(shutil.rmtree, site, ignore_errors=True)
    info = site / "no_gpu-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: no-gpu\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nno_gpu = no_gpu:platform_class\n")
    return [str(site), str(Path(__file__).parent.parent)]


def environment() -> dict[str, str]:
    """The variables that select the platform for a child process."""
    return ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *_folders()]))}


@functools.cache
def activate() -> None:
    """Select the platform for this process and its children. Call it before importing vLLM or ck_moe."""
    sys.path.extend(_folders())
    os.environ.update(environment())
