"""`vllm serve` on loopback, as a child that does not outlive this process."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import httpx

from vllm_ck_moe.compare import CompareError

_GRACE_SECONDS = 10
# Leads the server's process group, and ends it once its input closes, as it does however this process dies.
_GUARD = f"trap '' TERM; read _; kill -TERM 0; sleep {_GRACE_SECONDS}; kill -KILL 0"
# The log is read for the signs that the port is ours and that the plugin took layers.
_READABLE_LOG = {
    "VLLM_CONFIGURE_LOGGING": "1",
    "VLLM_LOGGING_CONFIG_PATH": "",
    "VLLM_LOGGING_LEVEL": "INFO",
    "VLLM_USE_RUST_FRONTEND": "0",
    "PYTHONUNBUFFERED": "1",
}
_ERROR = re.compile(r"\b(?:\w*(?:Error|Exception)|error): (?!.*root cause).*")


class LocalServer:
    """Starts at once, and stops on leaving a `with`. `name` is for messages."""

    served_name = "model"

    def __init__(
        self, name: str, model: str, arguments: Sequence[str], environment: Mapping[str, str], log_path: Path
    ) -> None:
        # vLLM binds only after its imports. Held but not listening, the port goes to nobody else meanwhile, and
        # vLLM can share it, as it sets SO_REUSEADDR too.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        port = self._reserved.getsockname()[1]
        self.name, self.url, self.log_path = name, f"http://127.0.0.1:{port}", log_path
        command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", model, *arguments]
        command += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", self.served_name]
        command += ["--uvicorn-log-level", "info"]
        with log_path.open("w") as log:
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0
            )
            self.process = subprocess.Popen(
                command,
                env={**os.environ, **_READABLE_LOG, **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._guard.pid,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait_until_ready(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (status := self.process.poll()) is None:
            # Until our server says that it holds the port, whatever answers there is not ours.
            if "Application startup complete" in self.log:
                with contextlib.suppress(httpx.TransportError):
                    if httpx.get(f"{self.url}/health", trust_env=False).is_success:
                        return
            if time.monotonic() > deadline:
                raise CompareError(f"{self.name} was not ready after {seconds} s (--timeout)")
            time.sleep(0.1)
        if "Failed to infer device type" in self.log:
            raise CompareError("vLLM finds no GPU; `ck-moe check` needs none, nor do --stock-url and --plugin-url")
        errors = _ERROR.findall(self.log)
        raise CompareError(f"{self.name} did not start: {errors[-1] if errors else f'it ended with status {status}'}")

    def stop(self) -> None:
        if self._guard.returncode is not None:
            return
        try:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_GRACE_SECONDS)
        finally:
            os.killpg(self._guard.pid, signal.SIGKILL)  # its engine, ranks and compile workers too
            self._guard.communicate()
            self.process.wait()
            self._reserved.close()
        # The next server needs the GPU memory that they hold. The wait is bounded, as a zombie may stay for ever.
        with contextlib.suppress(ProcessLookupError):
            for _ in range(30):
                os.killpg(self._guard.pid, 0)
                time.sleep(0.1)
