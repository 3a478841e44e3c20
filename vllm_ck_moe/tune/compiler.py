"""Compiles plans into Triton's cache in many processes, each kernel once."""

import multiprocessing
import signal
from collections.abc import Hashable
from multiprocessing.pool import AsyncResult

from ck_moe.launch import Launch
from ck_moe.plans import Plan
from vllm_ck_moe.bench.results import one_line
from vllm_ck_moe.bench.target import Target

_KERNELS_A_PROCESS = 100  # Triton never frees a kernel, so the processes are replaced.


class Compiler:
    def __init__(self, processes: int) -> None:
        self._pool = multiprocessing.get_context("spawn").Pool(processes, _start, (), _KERNELS_A_PROCESS)
        self._backlog = 3 * processes
        self._kernels: dict[Hashable, AsyncResult[str | None]] = {}
        self._plans: dict[tuple[Target, int, Plan], list[AsyncResult[str | None]]] = {}

    def close(self) -> None:
        self._pool.terminate()

    @property
    def is_busy(self) -> bool:
        """Whether it has enough to do. A longer queue would fill with plans that a new winner makes stale."""
        return sum(not kernel.ready() for kernel in self._kernels.values()) >= self._backlog

    def request(self, target: Target, tokens: int, plan: Plan) -> None:
        if (target, tokens, plan) in self._plans:
            return
        keys = [(target, identity(launch)) for launch in target.launches(tokens, plan)]
        for index, key in enumerate(keys):
            if key not in self._kernels:
                self._kernels[key] = self._pool.apply_async(_compile, (target, tokens, plan, index))
        self._plans[target, tokens, plan] = [self._kernels[key] for key in keys]

    def is_done(self, target: Target, tokens: int, plan: Plan) -> bool:
        kernels = self._plans.get((target, tokens, plan))
        return kernels is not None and all(kernel.ready() for kernel in kernels)

    def failure(self, target: Target, tokens: int, plan: Plan) -> str | None:
        """Why a plan that is done did not compile."""
        return next(filter(None, (kernel.get() for kernel in self._plans[target, tokens, plan])), None)


def identity(launch: Launch) -> Hashable:
    """Equal for launches of one compiled kernel. Constexprs have upper-case names, and no integer is specialised on."""
    arguments = zip(launch.kernel.arg_names, launch.args, strict=False)
    fixed = [value if name.isupper() else getattr(value, "dtype", type(value)) for name, value in arguments]
    return launch.kernel.fn, repr((fixed, launch.options))


def _start() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports it.


def _compile(target: Target, tokens: int, plan: Plan, index: int) -> str | None:
    try:
        target.launches(tokens, plan)[index].compile()
    except Exception as error:  # Triton, LLVM and ptxas each have their own.
        return one_line(error)
    return None
