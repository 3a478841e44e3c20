"""Many runs of `ck-moe check` in one process of their own: it takes over vLLM for good, and vLLM is slow to import."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from typer.testing import CliRunner

from vllm_ck_moe.cli import app
from vllm_ck_moe.settings import DEFAULTS


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.status in (0, 1), self.stderr
        return json.loads(self.stdout)

    @property
    def group(self):
        (only,) = self.json["groups"]
        return only

    @property
    def error(self):
        """The one line of a run that gave no verdict."""
        assert (self.status, self.stdout) == (2, ""), self
        (line,) = self.stderr.splitlines()
        return line


def invoke(*arguments, **environment):
    environment = dict.fromkeys(DEFAULTS) | {"COLUMNS": "200"} | environment
    result = CliRunner().invoke(app, ["check", *map(str, arguments)], env=environment, catch_exceptions=False)
    return Outcome(result.exit_code, result.stdout, result.stderr)


def run_apart(jobs, folder):
    """Each job is a list of arguments, which may end with a dictionary of environment variables."""
    exchange = folder / "checks.json"
    exchange.write_text(json.dumps(jobs, default=str))
    # As a user's shell has it, whatever the other tests have chosen.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["HF_HUB_OFFLINE"] = "1"  # A folder needs no network.
    command = [sys.executable, "-m", __name__, str(exchange)]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=600)
    return {name: Outcome(**outcome) for name, outcome in json.loads(exchange.read_text()).items()}


def _run(job):
    *arguments, environment = job if isinstance(job[-1], dict) else [*job, {}]
    return vars(invoke(*arguments, **environment))


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(json.dumps({name: _run(job) for name, job in json.loads(path.read_text()).items()}))
