"""`ck-moe compare MODEL` as a process, with a mock in place of `vllm serve`."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

from tests.compare import mock_vllm
from tests.compare.mock_vllm import NOISE, is_running, starts

COMMAND = [sys.executable, "-c", "from vllm_ck_moe.cli import app; app()", "compare", "--tokens", "100"]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Trial:
    def __init__(self, folder):
        self.model, self.temporary = folder / "a model; $(false)", folder / "temporary"
        package = folder / "vllm" / "entrypoints" / "cli"
        for each in (self.model, self.temporary, package):
            each.mkdir(parents=True)
        (folder / "vllm" / "__init__.py").touch()
        shutil.copy(mock_vllm.__file__, package / "main.py")
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
        paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        self.environment |= {"PYTHONPATH": paths, "TMPDIR": str(self.temporary)}

    @contextlib.contextmanager
    def start(self, *arguments, **sides):
        (self.model / "sides.json").write_text(json.dumps(sides))
        options = {"env": self.environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*COMMAND, self.model, *arguments], **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, *arguments, **sides):
        with self.start(*arguments, **sides) as process:
            self.output, self.errors = process.communicate(timeout=120)
        assert not self.survivors()
        return process.returncode

    def seen(self, key):
        return [start[key] for start in starts(self.model)]

    def survivors(self):
        return [pid for pids in self.seen("pids") for pid in pids if is_running(pid)]


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path)


def test_the_servers_run_one_after_another_on_loopback_with_the_arguments_given(trial):
    trial.environment |= {"VLLM_API_KEY": "secret", "VLLM_CK_MOE": "off"}
    given = ["--hf-overrides", '{"a": "b c"}', "--json"]
    assert trial.run("--json", "--", *given) == 0
    assert json.loads(trial.output)["layers"] == "ck-moe runs 3 of 4 MoE layers"
    assert (trial.seen("mode"), trial.seen("others")) == (["auto", "off"], [[], []])
    for arguments in trial.seen("arguments"):
        assert arguments[:5] == [*given, "--host", "127.0.0.1"]
        assert "secret" not in " ".join(arguments)
    assert not list(trial.temporary.iterdir())


def test_they_can_start_together_and_keep_their_logs(trial, tmp_path):
    trial.environment["VLLM_CK_MOE"] = "require"
    with trial.start("--together", "--logs", tmp_path / "logs", plugin={"delay": 0.02}) as process:
        wait_for(lambda: len(trial.survivors()) == 4)
        assert "Passed" in process.communicate()[0]
    assert sorted(trial.seen("mode")) == ["off", "require"]
    assert sorted(log.name for log in (tmp_path / "logs").iterdir()) == ["plugin.log", "stock.log"]
    assert not trial.survivors()


@pytest.mark.parametrize(
    ("noise", "given", "added", "status"),
    [(NOISE, [], "--enforce-eager", 0), (5 * NOISE, ["--enforce-eager", "--seed=0"], "--no-enforce-eager", 1)],
)
def test_a_second_stock_server_starts_before_a_failure_is_declared(trial, noise, given, added, status):
    assert trial.run("--", *given, stock={"repeatable": True}, plugin={"noise": noise}) == status
    assert (trial.seen("side"), trial.seen("others")) == (["plugin", "stock", "second"], [[], [], []])
    assert trial.seen("arguments")[2][: len(given) + 1] == [*given, added]
    assert "Second stock, prefill" in trial.output
    assert "--floor-url" not in trial.errors


_CRASH = "(Engine) ERROR ValueError: out of memory\nRuntimeError: Engine failed. See root cause above."


@pytest.mark.parametrize(
    ("sides", "words"),
    [
        ({"plugin": {"log": ""}}, "kernels did not run, so there is nothing to compare: the model has no MoE layer"),
        ({"plugin": {"log": "ck-moe runs 0 of 4 MoE layers\n  mlp: left to vLLM: LoRA"}}, "left to vLLM: LoRA"),
        ({"stock": {"log": _CRASH, "end": "crash"}}, "the stock server did not start: ValueError: out of memory"),
        ({"plugin": {"end": "crash"}}, "the plugin's server did not start: it ended with status 3"),
        ({"plugin": {"log": "RuntimeError: Failed to infer device type", "end": "crash"}}, "vLLM finds no GPU"),
        ({"plugin": {"canned": [500, "died"]}}, "status 500: died"),
    ],
)
def test_an_error_stops_the_servers_and_points_to_their_logs(trial, sides, words):
    assert trial.run(**sides) == 2
    (line,), (logs,) = trial.errors.splitlines(), trial.temporary.iterdir()
    assert words in line
    assert line.endswith(f"(logs in {logs})")
    assert (logs / "plugin.log").exists()


def test_a_start_that_hangs_times_out(trial):
    assert trial.run("--timeout", "1", plugin={"end": "hang"}) == 2
    assert "not ready after 1 s (--timeout)" in trial.errors


def test_the_port_is_held_while_the_server_has_not_yet_bound_it(trial):
    with trial.start(plugin={"end": "hang"}), socket.socket() as other:
        wait_for(lambda: trial.seen("arguments"))
        (arguments,) = trial.seen("arguments")
        with pytest.raises(OSError, match="Address already in use"):
            other.bind(("127.0.0.1", int(arguments[arguments.index("--port") + 1])))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_server_survives_a_signal(trial, number):
    # A test run in the background may itself ignore a signal, and would hand that down.
    handlers = {each: signal.signal(each, signal.default_int_handler) for each in (signal.SIGINT, signal.SIGHUP)}
    with trial.start("--together", plugin={"delay": 100}, stock={"end": "hang"}) as process:
        for each, handler in handlers.items():
            signal.signal(each, handler)
        wait_for(lambda: len(trial.survivors()) == 4)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    if number == signal.SIGKILL:
        wait_for(lambda: not trial.survivors())
    else:
        assert (process.returncode, trial.survivors(), list(trial.temporary.iterdir())) == (128 + number, [], [])


@pytest.mark.parametrize(
    ("arguments", "environment", "words"),
    [
        (["--", "--api-key=secret"], {}, "leave out --api-key:"),
        (["--", "--ssl-certfile", "secret"], {}, "leave out --ssl-certfile:"),
        ([], {"VLLM_CK_MOE_PACK": "yes"}, "VLLM_CK_MOE_PACK must be 0 or 1"),
        (["--logs", __file__], {}, "File exists"),
    ],
)
def test_a_mistake_is_found_before_any_server_starts(trial, arguments, environment, words):
    trial.environment |= environment
    assert trial.run(*arguments) == 2
    (line,) = trial.errors.splitlines()
    assert words in line
    assert "secret" not in line
    assert not starts(trial.model)
