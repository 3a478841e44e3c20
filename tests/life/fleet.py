"""Eight engines with torch.compile and CUDA graphs, which run side by side and serve several tests each.

One in each format starts on model A with an empty compile cache, and later reloads model B. The others start on B, so
the two kinds are each other's reference: a fresh load for the first, and a cold cache for the second.
"""

import contextlib
import functools
from types import SimpleNamespace

from tests.life.models import GPU_OPTIONS, model_in, prompts_of
from tests.life.run_steps import Living, step

CAPTURED = [1, 8, 16]
SWEPT = 300
SLEEPS = [(level, cycle) for level in (1, 2) for cycle in range(3)]
# Prompts and new tokens. Three sequences leave padding rows in a graph.
REPLAYED = {f"decode-{size}": (prompts_of(*[2] * size), 6) for size in (1, 3, 8)}
EAGER = {f"prefill-{sum(sizes)}": (prompts_of(*sizes), 1) for sizes in ([40], [300], [2048, 2048])}
# The starts over one compile cache, in order: VLLM_CK_MOE and the format.
SWITCHES = {
    "off": ("off", "bf16"),
    "on": ("require", "bf16"),
    "off-again": ("off", "bf16"),
    "packed": ("require", "12-bit"),
}

# Inductor would choose between kernels by timing them, and so round differently from one start to the next.
_COMPILATION = {"cudagraph_capture_sizes": CAPTURED, "inductor_compile_config": {"deterministic": True}}
# The warm-up that this turns off is that of vLLM's own kernels.
_OPTIONS = GPU_OPTIONS | {"compilation_config": _COMPILATION, "kernel_config": {"enable_jit_warmup": False}}
_ALL = {"batches": REPLAYED | EAGER}


def _whole_life(first, second):
    return {
        "start": step("start", model=first, options=_OPTIONS | {"enable_sleep_mode": True}),
        "monitor": step("forbid_compiling"),
        "A": step("answer", **_ALL),
        "poison": step("poison", **_ALL),
        "sweep": step("sweep", up_to=SWEPT),
        "B": step("reload", model=second, **_ALL),
        "A again": step("reload", model=first, **_ALL),
        **{f"sleep {level}.{cycle}": step("sleep", level=level, **_ALL) for level, cycle in SLEEPS},
        "late kernel": step("compile_late"),
    }


def _one_answer(model, follows=None):
    return {"start": step("start", model=model, options=_OPTIONS, follows=follows), "B": step("answer", **_ALL)}


@contextlib.contextmanager
def running(folder):
    """Yields the `lives` and the engines that loaded B `fresh`, by format, and the `switches` by name."""
    lives, switches, last_log = {}, {}, None
    with contextlib.ExitStack() as stack:
        model = functools.partial(model_in, folder)

        def launch(name, steps, format, mode="require", **environment):
            environment["VLLM_CK_MOE_PACK"] = str(int(format == "12-bit"))
            return stack.enter_context(Living(steps, mode, folder / name, **environment))

        for name, (mode, format) in SWITCHES.items():
            steps = _one_answer(model(format, 1), last_log)
            switches[name] = launch(name, steps, format, mode, VLLM_CACHE_ROOT=str(folder / "one-cache"))
            last_log = switches[name].log_path
        environments = {
            "bf16": {"VLLM_RELOAD_MODE": "direct", "TRITON_CACHE_DIR": str(folder / "empty-triton-cache")},
            "12-bit": {"VLLM_RELOAD_MODE": "layerwise"},
            "fp8": {"VLLM_RELOAD_MODE": "direct"},
        }
        for format, environment in environments.items():
            lives[format] = launch(format, _whole_life(model(format, 0), model(format, 1)), format, **environment)
        fresh = {"bf16": switches["on"], "12-bit": switches["packed"]}
        fresh["fp8"] = launch("fresh-fp8", _one_answer(model("fp8", 1)), "fp8")
        yield SimpleNamespace(lives=lives, fresh=fresh, switches=switches)
