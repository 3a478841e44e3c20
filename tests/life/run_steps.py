"""A child process that takes an engine through named steps of `steps.Life`, and reports on each as it ends."""

import json
import os
import sys
import traceback
from pathlib import Path

from tests.plugin import run_engine


class Living(run_engine.Engines):
    """Each job is a `step`."""

    module = __name__

    @property
    def log_path(self):
        return self._log

    def answers(self, name):
        return self.result(name)["scored"]


def step(method, **arguments):
    return method, {name: str(value) if isinstance(value, Path) else value for name, value in arguments.items()}


def main(folder):
    from tests.life.steps import Life  # It imports vLLM, which needs its platform chosen first.

    life = Life()
    for name, (method, arguments) in json.loads((folder / "jobs.json").read_text()).items():
        try:
            result = getattr(life, method)(**arguments)
        except Exception:  # The other steps still run.
            result = {"error": traceback.format_exc()}
            print(f"The step {name!r} failed:", result["error"], sep="\n")
        run_engine.publish(folder, name, result)
    os._exit(0)  # A live engine's threads must not hold up the exit.


if __name__ == "__main__":
    if sys.argv[2] == "no-gpu":
        run_engine.without_a_gpu()
    main(Path(sys.argv[1]))
