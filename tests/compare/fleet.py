"""The trained model in each format, and the servers that score it. They start side by side, as each takes a minute."""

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

# The checkpoint that stock serves beside each format.
SOURCES = {"bf16": "bf16", "12-bit": "bf16", "fp8": "fp8", "int4": "int4"}
FAULTS = ("swapped-expert", "doubled-scale", "doubled-in-small-graphs")
# For each way in which the command can end: its --stock-url, --plugin-url and --floor-url.
BY_URL = {
    "pass": ("stock-int4", "int4-converted", "eager-int4"),
    "fail": ("stock-fp8", "fp8-unclamped"),
    "no verdict": ("stock-bf16", "stock-bf16"),
}

_TOKENS = 1024
_QUANTIZERS = {"bf16": None, "fp8": Fp8(), "int4": compressed_int(128)}
_COMPILATION = {"cudagraph_capture_sizes": [1, 4, 16, 32], "inductor_compile_config": {"combo_kernels": False}}
_ARGUMENTS = [
    *("--attention-backend", "TRITON_ATTN", "--max-model-len", "512"),
    *("--max-num-seqs", "32", "--max-num-batched-tokens", "512"),
    *("--gpu-memory-utilization", "0.02", "--kv-cache-memory-bytes", str(128 << 20)),
    *("--compilation-config", json.dumps(_COMPILATION)),
    *("--kernel-config", json.dumps({"enable_jit_warmup": False}), "--no-enable-extensible-kv-cache"),
]
_WITH_FAULTS = "--worker-extension-cls", "tests.compare.faults.Faults"
_COMPARE = [sys.executable, "-c", "from vllm_ck_moe.cli import app; app()", "compare", "--json"]


class Fleet(contextlib.ExitStack):
    """`commands` holds the future of each run of `ck-moe compare`: those of BY_URL, and "own servers"."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.servers, self.exact, self.commands, self._scores = folder, {}, {}, {}, {}
        self._environment = {"VLLM_CACHE_ROOT": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
        self._threads = self.enter_context(ThreadPoolExecutor(64))
        self.callback(lambda: list(self._threads.map(Server.stop, self.servers.values())))
        # vLLM caches the answer, which spares each server a process.
        inspect = f"from vllm import ModelRegistry; ModelRegistry.models[{ARCHITECTURE!r}].inspect_model_cls()"
        self._threads.submit(self._run, [sys.executable, "-c", inspect])

    def start(self, model):
        self._write_checkpoints(model)
        own = [self.folder / "bf16-converted", "--together", "--logs", self.folder / "command", "--tokens", _TOKENS]
        self.commands["own servers"] = self._threads.submit(self._run, [*_COMPARE, *own, "--", *_ARGUMENTS])
        for source in _QUANTIZERS:
            self._serve(f"stock-{source}", source, "off")
            self._serve(f"eager-{source}", source, "off", ["--enforce-eager"])
        for format, source in SOURCES.items():
            environment = {"VLLM_CK_MOE_PACK": str(int(format == "12-bit")), "VLLM_SERVER_DEV_MODE": "1"}
            self._serve(format, source, "require", _WITH_FAULTS, environment, FAULTS)
        for name in ("12-bit-converted", "fp8-converted", "int4-converted", "fp8-unclamped"):
            self._serve(name, name, "require")
        for ending, names in BY_URL.items():
            self.commands[ending] = self._threads.submit(self._compare_urls, names)

    def scores(self, name, fault=None):
        if self._scores[name, fault].exception():
            self.servers[name].print_end_of_log()
        return self._scores[name, fault].result()

    def _write_checkpoints(self, model):
        self.exact = {source: model.save(self.folder / source, how) for source, how in _QUANTIZERS.items()}
        model.save(self.folder / "fp8-unclamped", _QUANTIZERS["fp8"], swiglu_limits=[0] * LAYERS)
        for format, source in SOURCES.items():
            convert(self.folder / source, self.folder / f"{format}-converted", pack=format == "12-bit")

    def _serve(self, name, checkpoint, mode, arguments=(), environment=None, faults=()):
        environment = self._environment | (environment or {})
        server = Server(self.folder / checkpoint, mode, [*_ARGUMENTS, *arguments], self.folder, name, environment)
        self.servers[name], earlier = server, None
        for fault in (None, *faults):
            earlier = self._scores[name, fault] = self._threads.submit(_score, server, fault, earlier)

    def _compare_urls(self, names):
        for name in names:
            self._scores[name, None].result()  # It is ready then, and idle.
        sides = zip(("stock", "plugin", "floor"), names, strict=False)
        return self._run([*_COMPARE, "--tokens", 508, *(f"--{side}-url={self.servers[n].url}" for side, n in sides)])

    def _run(self, command):
        options = {"env": os.environ | self._environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
            self.callback(process.terminate)
            output, errors = process.communicate()
        return subprocess.CompletedProcess(command, process.returncode, output, errors)


def _score(server, fault, earlier):
    if earlier:
        earlier.result()
    server.wait_until_ready()
    passages = cut_passages(server.client, BUILT_IN_TEXT.read_text("utf-8"), _TOKENS)
    if fault:
        server.client.request("/collective_rpc", {"method": "set_fault", "args": [fault]})
    return score(server.client, passages)
