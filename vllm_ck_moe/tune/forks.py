"""Where the tuner's processes come from: a server that imports torch and Triton once for all. Imports neither."""

import functools
import multiprocessing
from multiprocessing import forkserver
from typing import Any

# They must leave CUDA alone as they are imported, or no fork could use it.
PRELOADED = ["vllm_ck_moe.cli", "vllm_ck_moe.tune.run"]


@functools.cache
def context() -> Any:
    """The first call starts the server, which imports in the background."""
    forkserver.set_forkserver_preload(PRELOADED)
    try:
        forkserver.ensure_running()
    except OSError:  # TMPDIR may be too long for a socket's name.
        return multiprocessing.get_context("spawn")
    return multiprocessing.get_context("forkserver")
