"""The processes behind the search: what a bad plan does to them, and that none lives long enough to grow."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest

from ck_moe.launch import Launch
from ck_moe.rule_of_thumb import guess_plan
from tests.tune.targets import target
from vllm_ck_moe.tune import compiler, forks, referee, run
from vllm_ck_moe.tune.trials import Outcome
from vllm_ck_moe.tune.worker import Worker


class Acting:
    """Trials in which a plan is a word that says what happens."""

    def __init__(self, target, counts):
        self.best = None

    def hold(self, tokens, plan):
        self.best = plan
        self.challenge(tokens, plan)
        return os.getpid()

    def challenge(self, tokens, plan):
        assert self.best
        if plan == "hangs":
            time.sleep(600)
        if plan == "dies":
            os._exit(1)
        if plan == "faults":
            raise RuntimeError("an illegal memory access was encountered")
        return Outcome(1.5, True)


@pytest.fixture
def judge():
    with contextlib.closing(referee.Referee(Acting)) as started:
        started.take_on(None, [1])
        yield started


def test_a_plan_that_hangs_or_breaks_the_process_costs_only_itself(judge, monkeypatch):
    monkeypatch.setattr(referee, "TRIAL_SECONDS", 0.5)
    processes = set()
    for plan, fault in (("hangs", "did not end within 0.5 s"), ("dies", "process died"), ("faults", "illegal memory")):
        processes.add(judge.hold(1, "works"))
        outcome = judge.challenge(1, plan)
        assert not outcome.won
        assert fault in outcome.fault
    assert len(processes) == 3
    assert not any(os.path.exists(f"/proc/{process}") for process in processes)


def test_the_process_is_replaced_after_so_many_trials_and_a_broken_best_plan_stops_the_run(judge, monkeypatch):
    monkeypatch.setattr(referee, "_CALLS_A_PROCESS", 4)
    processes = []
    for _ in range(3):
        processes.append(judge.hold(1, "works"))
        assert judge.challenge(1, "works").won
    assert processes[0] == processes[1] != processes[2]
    with pytest.raises(ValueError, match=r"the plan in use for 1 tokens could not be timed: .*illegal memory"):
        judge.hold(1, "faults")


def printed_with_real_kernels(script):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


def test_what_the_forks_inherit_leaves_cuda_alone():
    script = "import torch; torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = None; import "
    assert printed_with_real_kernels(script + ", ".join(forks.PRELOADED) + "; print('imported')") == "imported\n"


def test_processes_that_meet_the_kernels_in_another_order_agree_on_their_hashes():
    script = (
        "from tests.kernels.offline import H100, MetaLayer; from vllm_ck_moe.bench.hashes import hash_kernels; "
        "hash_kernels(); launches = MetaLayer(H100, 128, 8, 2048, 768).launches(1000); "
        "print(*sorted(each.kernel.cache_key for each in launches[::{}]))"
    )
    forwards, backwards = (printed_with_real_kernels(script.format(step)).split() for step in (1, -1))
    assert forwards == backwards != []


def surroundings():
    return os.environ


def test_a_process_uses_the_kernel_cache_that_was_chosen_after_its_server_started():
    forks.context()
    with run._passing_kernel_cache(), contextlib.closing(Worker(surroundings)) as worker:
        worker.set_up()
        assert "ck-moe-tune-" in worker.call("get", "TRITON_CACHE_DIR", seconds=300)


def test_a_kernel_that_does_not_compile_gives_its_reason(monkeypatch):
    def fail(launch):
        raise RuntimeError("ptxas gave up\nat length")

    monkeypatch.setattr(Launch, "compile", fail)
    layer = target()
    assert compiler.Kernels().compile(layer, 1, guess_plan(layer.problem, 1), 0) == "RuntimeError: ptxas gave up"


class ActingKernels:
    """The token count says what happens. A kernel that compiles gives its process as the failure."""

    def compile(self, target, tokens, plan, index):
        if tokens == DIES:
            os.kill(os.getpid(), signal.SIGKILL)
        if tokens == HANGS:
            time.sleep(600)
        return str(os.getpid())


class OneKernelEach:
    def launches(self, tokens, plan):
        return [tokens]


DIES, HANGS = -1, -2


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(compiler, "identity", lambda launch: launch)
    with contextlib.closing(compiler.Compiler(1, ActingKernels)) as started:
        yield started


def compiled(pool, *token_counts):
    layer, deadline = OneKernelEach(), time.monotonic() + 300
    for tokens in token_counts:
        pool.request(layer, tokens, None)
    while not all(pool.is_done(layer, tokens, None) for tokens in token_counts):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return [pool.failure(layer, tokens, None) for tokens in token_counts]


def test_a_kernel_that_kills_or_hangs_the_compiler_costs_only_itself(pool, monkeypatch):
    before, died, after = compiled(pool, 1, DIES, 2)
    assert died == "its process died"
    assert int(before) != int(after)
    assert not pool.is_busy
    monkeypatch.setattr(compiler, "KERNEL_SECONDS", 0.5)
    assert compiled(pool, HANGS) == ["it did not end within 0.5 s"]


def test_compiling_processes_are_replaced_and_none_outlives_the_compiler(pool, monkeypatch):
    monkeypatch.setattr(compiler, "_KERNELS_A_PROCESS", 3)
    first, *same, other = compiled(pool, 1, 2, 3, 4)
    assert same == [first, first] != [other, other]
    children = set(multiprocessing.active_children())
    for tokens in (HANGS, 5, 6):
        pool.request(OneKernelEach(), tokens, None)
    pool.close()
    assert not os.path.exists(f"/proc/{int(other)}")
    assert set(multiprocessing.active_children()) < children


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_run_that_is_told_to_stop_leaves_no_process_and_no_kernels(own_tables, tmp_path_factory, monkeypatch, number):
    temporary, children = tmp_path_factory.mktemp("temporary"), set(multiprocessing.active_children())
    forks.context()  # Its socket stays until this process ends.
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    monkeypatch.setattr(run, "environment", dict)

    def stop():
        assert list(temporary.iterdir())
        assert signal.getsignal(number) != signal.SIG_DFL
        signal.raise_signal(number)

    previous = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit) as ended:
            run.tune(stop, None, time.monotonic() + 60, 1)
    finally:
        signal.signal(number, previous)
    assert ended.value.code == 128 + number
    assert not list(temporary.iterdir())
    assert set(multiprocessing.active_children()) <= children
