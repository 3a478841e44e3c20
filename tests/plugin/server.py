"""`vllm serve` on loopback, set up for tests."""

import os
from pathlib import Path

from tests.plugin.scoring import Scored
from vllm_ck_moe.compare.client import Client
from vllm_ck_moe.compare.server import LocalServer


class Server(LocalServer):
    """`name` is that of its log in `folder`, for tests that start several servers in one mode."""

    served_name = "tiny"
    request_seconds = 120

    def __init__(self, model, mode, arguments, folder, name=None, environment=None):
        self.mode, name = mode, name or mode
        # vLLM imports worker extensions from the tests.
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
        settings = {"VLLM_CK_MOE": mode, "VLLM_NO_USAGE_STATS": "1", "VLLM_CACHE_ROOT": str(folder / "cache")}
        settings |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_API_KEY": "", "PYTHONPATH": paths, **(environment or {})}
        super().__init__(f"the server {name!r}", str(model), arguments, settings, folder / f"{name}.log")
        self.client = Client(self.name, self.url, self.served_name, timeout=self.request_seconds)

    def __exit__(self, error, *_):
        if error:
            self.print_end_of_log()
        with self.client:
            self.stop()

    def print_end_of_log(self):
        """With the engine's last errors, which the API server's own traceback would push out of sight."""
        lines = self.log.splitlines()
        errors = [line for line in lines[:-20] if " ERROR " in line]
        print(f"--- end of the log of {self.name}", *errors[-30:], *lines[-20:], sep="\n")

    def wait_until_ready(self, seconds=480):
        super().wait_until_ready(seconds)

    def score(self, prompts, new_tokens):
        """Sample replies to all prompts at once, so that they share batches."""
        sampling = {"max_tokens": new_tokens, "temperature": 1, "seed": 0, "ignore_eos": True}
        choices = self.client.complete(prompts, **sampling, logprobs=0, prompt_logprobs=0, return_token_ids=True)
        scored = []
        for prompt, choice in zip(prompts, choices, strict=True):
            steps = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
            logprobs = [step[str(token)]["logprob"] for token, step in steps] + choice["logprobs"]["token_logprobs"]
            scored.append(Scored(prompt + choice["token_ids"], logprobs))
        return scored
