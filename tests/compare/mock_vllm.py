"""A stand-in for `vllm serve` that answers compare's requests from a formula, as a thread or as a process."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

OPENING = 256  # any other token is a byte
NOISE = 0.02


def true_logprob(context, token):
    return -1 - (len(context) + context[-1] + token) % 7 / 2


@dataclass
class Mock:
    """Each mock's `seed` gives it noise of its own, and each phase too unless it is `repeatable`."""

    seed: str = "stock"
    noise: float = NOISE
    repeatable: bool = False
    error: dict = field(default_factory=dict)  # by phase, added to every log-probability
    key: str = ""
    longest: int = 4096
    canned: tuple | None = None  # the status and body of every completion
    delay: float = 0
    requests: list = field(default_factory=list)

    def step(self, context, tokens, phase):
        """The log-probabilities of `tokens`. With None among them, of the likeliest too, which repeats the last."""
        noise = random.Random(f"{self.seed}{context[-8:]}{len(context)}{self.repeatable or phase}").gauss(0, self.noise)
        step = {token: true_logprob(context, token) + noise + self.error.get(phase, 0) for token in tokens if token}
        return ({context[-1]: -0.5} if None in tokens else {}) | step

    def choice(self, prompt, body):
        if body.get("prompt_logprobs"):
            steps = [self.step(prompt[:at], [prompt[at], None], "prefill") for at in range(1, len(prompt))]
            return {"prompt_logprobs": [None, *({t: {"logprob": p} for t, p in step.items()} for step in steps)]}
        (forced,) = body["allowed_token_ids"]
        asked = body.get("logprob_token_ids", [None])
        steps = [self.step(context, asked, "decode") for context in (prompt, [*prompt, forced])]
        return {"logprobs": {"top_logprobs": [{f"token_id:{t}": p for t, p in step.items()} for step in steps]}}

    def answer(self, path, body):
        if path == "/health":
            return 200, ""
        if path == "/v1/models":
            return 200, {"data": [{"id": "listed"}]}
        if path == "/tokenize":
            tokens = [OPENING] * body["add_special_tokens"] + list(body["prompt"].encode())
            return 200, {"tokens": tokens, "max_model_len": self.longest}
        if path != "/v1/completions":
            return 404, {"detail": "Not Found"}
        self.requests.append(body)
        time.sleep(self.delay)
        if any(len(prompt) + body["max_tokens"] > self.longest for prompt in body["prompt"]):
            return 400, {"error": {"message": "too long"}}
        choices = [{"index": index, **self.choice(prompt, body)} for index, prompt in enumerate(body["prompt"])]
        return self.canned or (200, {"choices": choices[::-1]})

    def server(self, port=0):
        mock = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
                refused = mock.key and "/v1" in self.path and self.headers["Authorization"] != f"Bearer {mock.key}"
                status, reply = (401, {}) if refused else mock.answer(self.path, body)
                with contextlib.suppress(ConnectionError):
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        return HTTPServer(("127.0.0.1", port), Handler)

    @contextlib.contextmanager
    def running(self):
        with self.server() as server:
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def starts(model):
    """What each server process that was started on this folder found."""
    path = Path(model, "starts")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def main():
    """The model is a folder whose `sides.json` has, for each side, its `log`, an `end`, and fields of Mock."""
    _, model, *arguments = sys.argv[1:]
    mode = os.environ["VLLM_CK_MOE"]
    side = "plugin" if mode != "off" else "second" if "enforce-eager --host" in " ".join(arguments) else "stock"
    settings = json.loads(Path(model, "sides.json").read_text()).get(side, {})
    # Like a hung engine, this child takes no notice of SIGTERM.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    engine = subprocess.Popen(["sleep", "120"])
    abandons = settings.get("end") == "hang"
    signal.signal(signal.SIGTERM, signal.SIG_DFL if abandons else lambda *_: (engine.kill(), os._exit(engine.wait())))
    others = [pid for start in starts(model) for pid in start["pids"] if is_running(pid)]
    found = {"side": side, "mode": mode, "arguments": arguments, "pids": [os.getpid(), engine.pid], "others": others}
    with Path(model, "starts").open("a") as record:
        print(json.dumps(found), file=record)
    print(settings.pop("log", "INFO ck-moe runs 3 of 4 MoE layers" if side == "plugin" else ""))
    if end := settings.pop("end", None):
        time.sleep(120 if end == "hang" else 0)
        sys.exit(3)
    with Mock(side, key=os.environ["VLLM_API_KEY"], **settings).server(int(arguments[-5])) as server:
        print("INFO:     Application startup complete.")
        server.serve_forever()


if __name__ == "__main__":
    main()
