"""One of two engines that work together with no GPU, as under torchrun, on each job in FOLDER/jobs.json.

A job has a `model`, engine `options`, each rank's `prompts`, and whether to `pack`.
"""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

from tests.plugin.processes import RANKS
from tests.plugin.run_engine import score, start, without_a_gpu

NEW_TOKENS = 2


def _placement(worker):
    (balancer,) = worker.model_runner.eplb_state.model_states.values()
    return balancer.physical_to_logical_map.tolist()


def _rearrange(worker):
    worker.model_runner.eplb_state.rearrange()


def _run(model, options, prompts):
    from vllm_ck_moe.report import describe_model, summary

    llm = start(model, options | {"distributed_executor_backend": "external_launcher", "enable_prefix_caching": False})
    result = {"scored": score(llm, prompts, NEW_TOKENS)}
    if options.get("enable_eplb"):
        (before,) = llm.collective_rpc(_placement)
        with torch.inference_mode():
            llm.collective_rpc(_rearrange)
        result |= {"placements": (before, *llm.collective_rpc(_placement)), "rescored": score(llm, prompts, NEW_TOKENS)}
    (result["summary"],) = llm.apply_model(lambda model: summary(describe_model(model)))
    (result["calls"],) = llm.collective_rpc("kernel_calls")
    llm.llm_engine.engine_core.shutdown()
    return result


def main(folder, rank):
    from tests.plugin import all_to_all
    from vllm_ck_moe.settings import override_packing

    results = {}
    for name, job in json.loads((folder / "jobs.json").read_text()).items():
        if not torch.distributed.is_initialized():  # through a file, as vLLM's own store would listen on a port
            torch.distributed.init_process_group("gloo", f"file://{folder}/{name}", rank=rank, world_size=RANKS)
        with pytest.MonkeyPatch.context() as patch, override_packing(job["pack"]):
            if backend := job["options"].get("all2all_backend"):
                all_to_all.install(patch, backend, rank, RANKS, torch.distributed.group.WORLD)
            results[name] = _run(job["model"], job["options"], job["prompts"][rank])
    torch.save(results, folder / f"{rank}.pt")


if __name__ == "__main__":
    without_a_gpu()
    os.environ.update(RANK=sys.argv[2], LOCAL_RANK=sys.argv[2], VLLM_CK_MOE="require", VLLM_CACHE_ROOT=sys.argv[1])
    main(Path(sys.argv[1]), int(sys.argv[2]))
