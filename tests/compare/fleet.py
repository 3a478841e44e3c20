"""The trained model in each format, and the servers that score it. They start side by side, as each takes minutes."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from ck_moe_weights import convert
from tests.compare.trained import ARCHITECTURE, LAYERS
from tests.plugin.quantizers import Fp8, compressed_int
from tests.plugin.server import Server
from vllm_ck_moe.compare.command import BUILT_IN_TEXT
from vllm_ck_moe.compare.scoring import cut_passages, score

TOKENS = 1024
ARGUMENTS = [
    *("--attention-backend", "TRITON_ATTN", "--max-model-len", "512"),
    *("--max-num-seqs", "32", "--max-num-batched-tokens", "1024"),
    *("--gpu-memory-utilization", "0.02", "--kv-cache-memory-bytes", str(128 << 20)),
    *("--compilation-config", json.dumps({"cudagraph_capture_sizes": [1, 4, 16, 32]})),
    # Not "error": some of vLLM's own kernels compile on first use, and only ours are on trial.
    *("--jit-monitor-mode", "warn"),
]
# The checkpoint that stock serves beside each format.
SOURCES = {"bf16": "bf16", "12-bit": "bf16", "fp8": "fp8", "int4": "int4"}
FAULTS = ("swapped-expert", "doubled-scale", "doubled-in-small-graphs")
COMMAND = [sys.executable, "-c", "from vllm_ck_moe.cli import app; app()", "compare", "--tokens", str(TOKENS), "--json"]

_QUANTIZERS = {"bf16": None, "fp8": Fp8(), "int4": compressed_int(128)}
_WITH_FAULTS = "--worker-extension-cls", "tests.compare.faults.Faults"


class Fleet(contextlib.ExitStack):
    """`fleet[name]` waits for a server's scores. Those under a fault are `fleet[name, fault]`."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.servers, self.exact, self._scores = folder, {}, {}, {}
        self._environment = {"VLLM_CACHE_ROOT": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
        self._threads = self.enter_context(ThreadPoolExecutor(32))
        self.callback(lambda: list(self._threads.map(Server.stop, self.servers.values())))
        # vLLM caches the answer, which spares each server a process.
        inspect = f"from vllm import ModelRegistry; ModelRegistry.models[{ARCHITECTURE!r}].inspect_model_cls()"
        self._run([sys.executable, "-c", inspect])

    def start(self, model):
        for format, source in SOURCES.items():
            packed = format == "12-bit"
            if not packed:
                self.exact[source] = model.save(self.folder / source, _QUANTIZERS[source])
                self._serve(f"stock-{source}", source, "off")
            environment = {"VLLM_CK_MOE_PACK": str(int(packed)), "VLLM_SERVER_DEV_MODE": "1"}
            self._serve(format, source, "require", _WITH_FAULTS, environment, FAULTS)
            converted = self.folder / f"{format}-converted"
            convert(self.folder / source, converted, pack=packed)
            if format == "bf16":  # left to the command itself
                own = [str(converted), "--together", "--logs", str(self.folder / "command"), "--", *ARGUMENTS]
                self.command = self._run([*COMMAND, *own])
            else:
                self._serve(converted.name, converted.name, "require")
        model.save(self.folder / "fp8-unclamped", _QUANTIZERS["fp8"], swiglu_limits=[0] * LAYERS)
        self._serve("fp8-unclamped", "fp8-unclamped", "require")
        self._serve("eager-fp8", "fp8", "off", ["--enforce-eager"])

    def __getitem__(self, key):
        name, fault = key if isinstance(key, tuple) else (key, None)
        if self._scores[name, fault].exception():
            self.servers[name].print_end_of_log()
        return self._scores[name, fault].result()

    def _run(self, command):
        options = {"env": os.environ | self._environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = self.enter_context(subprocess.Popen(command, text=True, **options))
        self.callback(process.terminate)
        return process

    def _serve(self, name, checkpoint, mode, arguments=(), environment=None, faults=()):
        environment = self._environment | (environment or {})
        server = Server(self.folder / checkpoint, mode, [*ARGUMENTS, *arguments], self.folder, name, environment)
        self.servers[name], earlier = server, None
        for fault in (None, *faults):
            earlier = self._scores[name, fault] = self._threads.submit(_score, server, fault, earlier)


def _score(server, fault, earlier):
    if earlier:
        earlier.result()
    server.wait_until_ready()
    passages = cut_passages(server.client, BUILT_IN_TEXT.read_text("utf-8"), TOKENS)
    with _broken(server, fault) if fault else contextlib.nullcontext():
        return score(server.client, passages)


@contextlib.contextmanager
def _broken(server, fault):
    server.client.request("/collective_rpc", {"method": "set_fault", "args": [fault]})
    yield
    server.client.request("/collective_rpc", {"method": "set_fault", "args": ["none"]})
