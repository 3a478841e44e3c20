"""Run vLLM's engine on each job in FOLDER/jobs.json, and write each result beside it as soon as it is known.

A process of its own keeps the engine's changes to torch away from the other tests.
"""

import collections
import contextlib
import gc
import json
import os
import pkgutil
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import no_gpu

KERNELS = ("fused_moe", "fused_experts", "batched_experts")

_calls = collections.Counter()


def _counted(name, kernel):
    return lambda *args, **kwargs: (_calls.update([name]), kernel(*args, **kwargs))[1]


class KernelCounter:
    """A worker extension, so that each rank counts its own calls."""

    def count_kernel_calls(self):
        import ck_moe

        _calls.clear()
        self._spies = mock.patch.multiple(ck_moe, **{name: _counted(name, getattr(ck_moe, name)) for name in KERNELS})
        self._spies.start()

    def kernel_calls(self):
        self._spies.stop()
        return dict(_calls)


class Engines:
    """This module as a child process. A job has a `model`, engine `options` and `batches` of (prompts, new tokens).

    It may have a `mode` of its own, and name a function to `inspect` the loaded model with.
    """

    module = __name__

    def __init__(self, jobs, mode, folder, on_gpu=True, **variables):
        self._names, self._exchange, self._log = list(jobs), folder / f"{mode}-jobs", folder / f"{mode}.log"
        self._exchange.mkdir(parents=True)
        (self._exchange / "jobs.json").write_text(json.dumps(jobs))
        environment = {"VLLM_CK_MOE": mode, "VLLM_CACHE_ROOT": str(folder / mode), "OMP_NUM_THREADS": "1"}
        environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
        environment |= {"VLLM_LOGGING_LEVEL": "INFO", "PYTHONUNBUFFERED": "1"} | variables
        command = [sys.executable, "-m", self.module, str(self._exchange), "gpu" if on_gpu else "no-gpu"]
        with self._log.open("w") as log:
            options = {"cwd": Path(__file__).parents[2], "env": os.environ | environment, "start_new_session": True}
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # its workers too
        self._process.wait()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def result(self, name, seconds=900):
        """`scored`, a list of (tokens, logprobs) for each batch, and each rank's kernel `calls` and `inspected`."""
        path, deadline = self._exchange / f"{name}.result", time.monotonic() + seconds
        while not path.exists() and self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
        assert path.exists(), self.log[-10000:]
        result = json.loads(path.read_text())
        assert "error" not in result, result["error"]
        return result

    def results(self, seconds=900):
        assert self._process.wait(seconds) == 0, self.log[-10000:]
        return {name: self.result(name) for name in self._names}


def without_a_gpu():
    no_gpu.activate()
    gc.collect = lambda *_: 0  # vLLM's collections take longer than all else that a tiny model needs


def preload_model_class(folder):
    """Given the class, vLLM does not start a process to inspect it."""
    from vllm import ModelRegistry

    (architecture,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())


def score(llm, prompts, new_tokens):
    from vllm import SamplingParams

    sampling = SamplingParams(seed=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    scored = []
    for reply in llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False):
        tokens = [*reply.prompt_token_ids, *reply.outputs[0].token_ids]
        steps = [*reply.prompt_logprobs[1:], *reply.outputs[0].logprobs]
        scored.append((tokens, [step[token].logprob for token, step in zip(tokens[1:], steps, strict=True)]))
    return scored


def start(model, options):
    from vllm import LLM

    preload_model_class(model)
    llm = LLM(model, skip_tokenizer_init=True, worker_extension_cls="tests.plugin.run_engine.KernelCounter", **options)
    llm.collective_rpc("count_kernel_calls")
    return llm


def run(model, batches, options, mode=None, inspect=None):
    from vllm_ck_moe.settings import current_mode, override_mode

    with override_mode(mode or current_mode()):
        llm = start(model, options)
    result = {"scored": [score(llm, *batch) for batch in batches], "calls": llm.collective_rpc("kernel_calls")}
    return llm, result | {"inspected": llm.apply_model(pkgutil.resolve_name(inspect)) if inspect else None}


def shut_down(llm):
    import torch
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.v1.worker.workspace import reset_workspace_manager

    vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)  # vLLM calls it, and torch 2.11 lacks it
    if llm:
        llm.llm_engine.engine_core.shutdown()
    else:  # what an engine that failed may have left
        mock.patch.stopall()
        reset_workspace_manager()
        cleanup_dist_env_and_memory()


def publish(folder, name, result):
    (folder / "partial").write_text(json.dumps(result))
    (folder / "partial").rename(folder / f"{name}.result")


def main(folder):
    for name, job in json.loads((folder / "jobs.json").read_text()).items():
        try:
            llm, result = run(**job)
        except Exception:  # The other jobs still run.
            llm, result = None, {"error": traceback.format_exc()}
        publish(folder, name, result)
        shut_down(llm)


if __name__ == "__main__":
    if sys.argv[2] == "no-gpu":
        without_a_gpu()
    main(Path(sys.argv[1]))
