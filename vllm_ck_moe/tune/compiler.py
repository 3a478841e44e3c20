"""Compiles plans into Triton's cache in many processes, each kernel once."""

import queue
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import triton

from ck_moe.launch import INTERPRETED, Launch
from ck_moe.plans import Plan
from vllm_ck_moe.bench.hashes import hash_kernels
from vllm_ck_moe.bench.results import one_line
from vllm_ck_moe.bench.target import Target
from vllm_ck_moe.tune.worker import Stopped, Worker

KERNEL_SECONDS = 120.0
_KERNELS_A_PROCESS = 100  # Triton never frees a kernel, so the processes are replaced.


class Kernels:
    """What each process does."""

    def __init__(self) -> None:
        hash_kernels()
        if not INTERPRETED:
            # Nothing is launched here, and asking torch for a stream would give each process a context on the GPU.
            triton.runtime.driver.active.get_current_stream = lambda device: 0

    def compile(self, target: Target, tokens: int, plan: Plan, index: int) -> str | None:
        try:
            kernel = target.launches(tokens, plan)[index].compile()
            # Triton 3.6 builds a launcher with the C compiler, which the referee would otherwise wait for.
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
        except Exception as error:  # Triton, LLVM and ptxas each have their own.
            return one_line(error)
        return None


class Compiler:
    """LLVM may abort. multiprocessing's pool would wait for that kernel for ever, and an executor's would fail all."""

    def __init__(self, processes: int, make_kernels: Callable[[], Any] = Kernels) -> None:
        self._workers = [Worker(make_kernels) for _ in range(processes)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            worker.set_up()
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(processes)
        self._backlog = 3 * processes
        self._kernels: dict[Hashable, Future[str | None]] = {}
        self._unfinished: list[Future[str | None]] = []
        self._plans: dict[tuple[Target, int, Plan], list[Future[str | None]]] = {}

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()

    @property
    def is_busy(self) -> bool:
        """Whether it has enough to do. A longer queue would fill with plans that a new winner makes stale."""
        self._unfinished = [kernel for kernel in self._unfinished if not kernel.done()]
        return len(self._unfinished) >= self._backlog

    def request(self, target: Target, tokens: int, plan: Plan) -> None:
        if (target, tokens, plan) in self._plans:
            return
        keys = [(target, identity(launch)) for launch in target.launches(tokens, plan)]
        for index, key in enumerate(keys):
            if key not in self._kernels:
                self._kernels[key] = self._threads.submit(self._compile, target, tokens, plan, index)
                self._unfinished.append(self._kernels[key])
        self._plans[target, tokens, plan] = [self._kernels[key] for key in keys]

    def is_done(self, target: Target, tokens: int, plan: Plan) -> bool:
        kernels = self._plans.get((target, tokens, plan))
        return kernels is not None and all(kernel.done() for kernel in kernels)

    def failure(self, target: Target, tokens: int, plan: Plan) -> str | None:
        """Why a plan that is done did not compile."""
        return next(filter(None, (kernel.result() for kernel in self._plans[target, tokens, plan])), None)

    def _compile(self, target: Target, tokens: int, plan: Plan, index: int) -> str | None:
        worker = self._idle.get()
        try:
            if worker.calls >= _KERNELS_A_PROCESS:
                worker.restart()
            return worker.call("compile", target, tokens, plan, index, seconds=KERNEL_SECONDS)
        except Stopped as error:
            return str(error)
        finally:
            self._idle.put(worker)


def identity(launch: Launch) -> Hashable:
    """Equal for launches of one compiled kernel. Constexprs have upper-case names, and no integer is specialised on."""
    arguments = zip(launch.kernel.arg_names, launch.args, strict=False)
    fixed = [value if name.isupper() else getattr(value, "dtype", type(value)) for name, value in arguments]
    return launch.kernel.fn, repr((fixed, launch.options))
