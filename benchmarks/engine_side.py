"""One engine of engine.py's comparison, in its own process, started and timed by `vllm bench latency`'s code.

That command starts an engine for each case. Here its `main` is handed the running one, since a start takes far longer
than a case.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

# Dummy embeddings are within 1e-3, and attention's outputs drown them: after a few layers, all of a prompt's tokens
# would choose the same experts. This factor keeps them above the sum of 48 layers' outputs.
EMBEDDING_FACTOR = 2**22
NOTABLE = re.compile(r"ck-moe (?:warmed up|runs) .*|Selected \w+ for \w+|Using .* MoE backend")


class Case(NamedTuple):
    batch: int
    prompt: int
    steps: int
    repeats: int

    def options(self) -> list[str]:
        sizes = f"--batch-size={self.batch}", f"--input-len={self.prompt}", f"--output-len={self.steps}"
        return [*sizes, f"--num-iters={self.repeats}", "--num-iters-warmup=1"]


class WorkerProbe:
    """vLLM mixes this into its worker."""

    model_runner: Any

    def weight_bytes(self) -> int:
        return int(self.model_runner.model_memory_usage)

    def enlarge_embeddings(self) -> None:
        with torch.inference_mode():
            self.model_runner.get_model().model.embed_tokens.weight.data.mul_(EMBEDDING_FACTOR)

    def watch_last_gate(self) -> None:
        self._logits: list[torch.Tensor] = []
        gate = self.model_runner.get_model().model.layers[-1].mlp.gate
        self._hook = gate.register_forward_hook(lambda _, __, output: self._logits.append(output[0].clone()))

    def busiest_expert(self) -> float:
        """Its tokens over an even share, since `watch_last_gate`. NaN if any logit was not finite."""
        self._hook.remove()
        logits, top_k = torch.cat(self._logits), self.model_runner.get_model().config.num_experts_per_tok
        counts = logits.topk(top_k).indices.flatten().bincount(minlength=logits.shape[1]).float()
        return float(counts.max() / counts.mean()) if logits.isfinite().all() else torch.nan


def parse(options: list[str]) -> argparse.Namespace:
    from vllm.benchmarks import latency
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm bench latency")
    latency.add_cli_args(parser)
    return parser.parse_args([*options, f"--worker-extension-cls={__name__}.WorkerProbe"])


def step_ms(llm: Any, options: list[str], case: Case, output: Path) -> float:
    """The median of `vllm bench latency`, over the case's steps."""
    from vllm.benchmarks import latency

    np.random.seed(0)  # for its prompts
    with mock.patch.object(type(llm), "from_engine_args", return_value=llm):
        latency.main(parse([*options, *case.options(), f"--output-json={output}"]))
    return 1e3 * json.loads(output.read_text())["percentiles"]["50"] / case.steps


def busiest_expert(llm: Any, options: list[str], case: Case, output: Path) -> float:
    llm.collective_rpc("watch_last_gate")
    step_ms(llm, options, case._replace(repeats=1), output)
    return llm.collective_rpc("busiest_expert")[0]


def serve_orders(variables: dict[str, str], log: Path, orders: Connection) -> None:
    """Import at once, start on being sent options, and measure on being sent cases, of which the last is a prefill."""
    os.environ.update(variables)
    # vLLM logs to stdout, which is kept for the results.
    tee = subprocess.Popen(["tee", str(log)], stdin=subprocess.PIPE, stdout=sys.stderr)
    assert tee.stdin
    os.dup2(tee.stdin.fileno(), sys.stdout.fileno())
    from vllm import LLM, EngineArgs, ModelRegistry, envs
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    if "VLLM_CK_MOE" not in envs.environment_variables:
        sys.exit("vLLM did not load the plugin: install this package, and leave VLLM_PLUGINS unset")
    # Given only a model's name, vLLM starts a second Python to inspect its class.
    ModelRegistry.register_model(Qwen3MoeForCausalLM.__name__, Qwen3MoeForCausalLM)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the engine's own process is stopped too
    options = orders.recv()
    start = time.perf_counter()
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(parse(options)))
    try:
        facts = {
            "start-up, s": time.perf_counter() - start,
            "weights, GiB": llm.collective_rpc("weight_bytes")[0] / 2**30,
            "KV cache, 1,000 tokens": llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens / 1000,
        }
        llm.collective_rpc("enlarge_embeddings")
        orders.send("started")
        cases, output = orders.recv(), log.with_suffix(".json")
        facts["busiest expert / mean"] = busiest_expert(llm, options, [*cases.values()][-1], output)
        times = {name: step_ms(llm, options, case, output) for name, case in cases.items()}
        orders.send({"ms": times, "facts": facts, "log": NOTABLE.findall(log.read_text(errors="replace"))})
    finally:
        llm.llm_engine.engine_core.shutdown()
