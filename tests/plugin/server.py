"""`vllm serve` on loopback, as a child process."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

from tests.plugin.scoring import Scored

_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, model, mode, arguments, folder):
        with socket.create_server(("127.0.0.1", 0)) as reserved:
            port = reserved.getsockname()[1]
        self.mode, self._url, self._log = mode, f"http://127.0.0.1:{port}", folder / f"{mode}.log"
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *arguments]
        command += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", "tiny"]
        environment = {"VLLM_CK_MOE": mode, "VLLM_NO_USAGE_STATS": "1", "VLLM_CACHE_ROOT": str(folder / "cache")}
        environment |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOGGING_LEVEL": "INFO", "PYTHONUNBUFFERED": "1"}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, env=os.environ | environment, stdout=log, stderr=log, start_new_session=True
            )

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if error:
            print(f"--- end of the log with VLLM_CK_MOE={self.mode}", *self.log.splitlines()[-50:], sep="\n")
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # the engine and its compile workers too
        self._process.wait()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_until_ready(self, seconds=480):
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            # Until our server says that it holds the port, whatever answers there is not ours.
            if "Application startup complete" in self.log:
                with contextlib.suppress(OSError), _NO_PROXY.open(f"{self._url}/health", timeout=5):
                    return
            time.sleep(0.25)
        raise AssertionError(f"the server with VLLM_CK_MOE={self.mode} did not start")

    def score(self, prompts, new_tokens):
        """Sample replies to all prompts at once, so that they share batches."""
        body = {"model": "tiny", "prompt": prompts, "max_tokens": new_tokens, "temperature": 1, "seed": 0}
        body |= {"ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0, "return_token_ids": True}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/v1/completions", json.dumps(body).encode(), headers)
        with _NO_PROXY.open(request, timeout=120) as response:
            choices = json.load(response)["choices"]
        scored = []
        for choice in choices:
            prompt = prompts[choice["index"]]
            steps = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
            logprobs = [step[str(token)]["logprob"] for token, step in steps] + choice["logprobs"]["token_logprobs"]
            scored.append(Scored(prompt + choice["token_ids"], logprobs))
        return scored
