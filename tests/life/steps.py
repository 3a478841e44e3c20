"""What can happen to an engine in its life. These steps run in the engine's own process."""

import contextlib
import functools
import gc
import os
import time
from pathlib import Path
from unittest import mock

import torch
from triton import knobs
from vllm import SamplingParams
from vllm.compilation.counter import compilation_counter
from vllm.device_allocator import get_mem_allocator_instance
from vllm.lora.request import LoRARequest
from vllm.utils import jit_monitor
from vllm.utils.mem_utils import PeakTracker, active_peak_tracker
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.worker.workspace import current_workspace_manager

import ck_moe
from tests.life.models import written
from tests.plugin import run_engine

_OUT_OF_THE_COMPILER = ("saved AOT compiled function", "Directly load AOT compilation", "init engine")


class Life:
    llm = None

    def start(self, model, options, follows=None):
        """`follows` is the log of an engine that has to be done with the compile cache before this one reads it."""
        profile = UniProcExecutor.determine_available_memory

        def profile_in_turn(executor):  # the model's first run, which compiles it or loads it from the cache
            while follows and not any(sign in Path(follows).read_text() for sign in _OUT_OF_THE_COMPILER):
                time.sleep(0.2)
            with _passing_memory() as self._profiled:
                return profile(executor)

        with mock.patch.object(UniProcExecutor, "determine_available_memory", profile_in_turn):
            self.llm = run_engine.start(written(**model), options)
        counter = compilation_counter
        return {"compiled": counter.num_aot_compiles, "loaded": counter.num_aot_artifacts_loaded}

    def refuse_to_start(self, model, options, environment):
        try:
            with mock.patch.dict(os.environ, environment):
                self.start(model, options)
        except RuntimeError as error:
            return {"message": str(error)}
        finally:
            self.stop()
        raise AssertionError("the engine started")

    def forbid_compiling(self):
        """What --jit-monitor-mode error does once the engine is ready, but vLLM's own kernels may still compile."""
        jit_monitor.activate(mode="error")
        monitor = knobs.runtime.jit_post_compile_hook
        knobs.runtime.jit_post_compile_hook = lambda **event: (
            monitor(**event) if event["fn"].module.startswith("ck_moe") else None
        )
        return {}

    def stop(self):
        run_engine.shut_down(self.llm)
        self.llm = None
        return {}

    def answer(self, batches, adapter=None):
        """For each batch, its log-probabilities and the token counts that reached our layer outside a CUDA graph."""
        generate = functools.partial(self.llm.generate, lora_request=adapter and LoRARequest("adapter", 1, adapter))
        result = {"scored": {}, "eager": {}}
        for name, batch in batches.items():
            with _token_counts() as seen, mock.patch.object(self.llm, "generate", generate):
                result["scored"][name] = run_engine.score(self.llm, *batch)
            result["eager"][name] = sorted(seen)
        return result | {"addresses": {name: param.data_ptr() for name, param in self._parameters().items()}}

    def reload(self, model, batches):
        self.llm.collective_rpc("reload_weights", kwargs={"weights_path": written(**model)})
        return self.answer(batches)

    def sleep(self, level, batches):
        """Also tells, for each expert matrix, whether its memory was released and whether a copy was kept."""
        # vLLM insists that sleeping frees memory on the whole card, where other processes may be taking some.
        with mock.patch.object(torch.accelerator, "get_memory_info", return_value=torch.accelerator.get_memory_info()):
            self.llm.sleep(level)
        matrices = [param for param in self._parameters().values() if param.ndim == 4]
        held = [_allocation_of(tensor) for tensor in matrices]
        result = {
            "released": [allocation.is_asleep for allocation in (*held, _allocation_of(_workspace()))],
            "copied": [allocation.cpu_backup_tensor is not None for allocation in held],
        }
        self.llm.wake_up(["weights"])
        _poison(_workspace())  # Fresh pages tend to hold zeros, which nothing may count on.
        if level == 2:
            _poison(*matrices)
            self.llm.collective_rpc("reload_weights")
        self.llm.wake_up(["kv_cache"])
        return result | self.answer(batches)

    def sweep(self, up_to):
        """One step of each token count to `up_to`, of each at which the kernels change +-1, and of the most."""
        config = self.llm.llm_engine.vllm_config
        most, longest = config.scheduler_config.max_num_batched_tokens, config.model_config.max_model_len - 1
        problem = self._model().model.layers[0].mlp.experts.routed_experts.quant_method.problem()
        edges = {edge + offset for edge in ck_moe.warmup_token_counts(problem, most) for offset in (-1, 0, 1)}
        counts = sorted({*range(1, up_to + 1), *edges} - {0, most + 1})
        workspaces = [(_workspace().data_ptr(), _workspace().nbytes)]
        with _token_counts() as seen, _passing_memory() as passing:
            for count in counts:
                tokens = [1 + position % 200 for position in range(count)]
                prompts = [{"prompt_token_ids": tokens[first : first + longest]} for first in range(0, count, longest)]
                self.llm.generate(prompts, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False)
        workspaces.append((_workspace().data_ptr(), _workspace().nbytes))
        return {
            "counts": counts,
            "eager": sorted(seen),
            "workspaces": workspaces,
            "locked": current_workspace_manager().is_locked(),
            "bytes": {"profiling": self._profiled["bytes"], "sweep": passing["bytes"]},
        }

    def poison(self, batches):
        """Answer with NaN in the workspace, and in all memory that the allocator had handed out and got back."""
        cached = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        sizes = [1 << 19] * 64 + [cached]  # for the allocator's small pool, and its large one
        blocks = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
        _poison(*blocks, _workspace())
        return self.answer(batches)

    def compile_late(self):
        """Run a kernel of ours that no layer uses, to see the monitor object."""
        try:
            ck_moe.softmax(torch.zeros(4, 64, device="cuda"))
        except RuntimeError as error:
            return {"message": str(error)}
        raise AssertionError("the monitor let a kernel compile")

    def _model(self):
        return self.llm.apply_model(lambda model: model)[0]

    def _parameters(self):
        return dict(self._model().named_parameters())


@contextlib.contextmanager
def _token_counts():
    seen, fused_moe = set(), ck_moe.fused_moe

    def recorded(x, *args, **kwargs):
        seen.add(len(x))
        return fused_moe(x, *args, **kwargs)

    with mock.patch.object(ck_moe, "fused_moe", recorded):
        yield seen


@contextlib.contextmanager
def _passing_memory():
    """The most GPU memory in use inside, beyond what stays. As in vLLM's profiling, torch.compile's does not count."""
    measured = {}
    if not torch.cuda.is_initialized():
        yield measured
        return
    tracker = PeakTracker(torch.device("cuda", 0))
    outside = active_peak_tracker.set(tracker)
    yield measured
    active_peak_tracker.reset(outside)
    gc.collect()
    measured["bytes"] = tracker.peak() - torch.cuda.memory_allocated()


@torch.inference_mode()
def _poison(*tensors):
    for tensor in tensors:
        tensor.view(torch.uint8).fill_(0xFF)


def _workspace():
    return current_workspace_manager()._current_workspaces[0]


def _allocation_of(tensor):
    allocations = get_mem_allocator_instance().pointer_to_data.items()
    (found,) = (each for start, each in allocations if 0 <= tensor.data_ptr() - start < each.handle[1])
    return found
