"""One of two ranks with no GPU: loads each checkpoint in FOLDER/jobs.json and saves what its first layer computes."""

import json
import sys
from pathlib import Path

import torch

import no_gpu
from tests.plugin.processes import RANKS


def main(folder, rank):
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.worker.workspace import init_workspace_manager

    from tests.plugin.bare_layer import DEVICE, install_plugin
    from tests.plugin.loaded_model import LoadedModel, engine_config
    from vllm_ck_moe.settings import override_packing

    install_plugin()
    init_workspace_manager(DEVICE)
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(RANKS, rank, f"file://{folder}/store", rank, "gloo")
    results, layout = {}, None
    for name, job in json.loads((folder / "jobs.json").read_text()).items():
        config = engine_config(job["model"], distributed_executor_backend="mp", **job["options"])
        parallel = config.parallel_config
        if splits_tokens := parallel.data_parallel_size > 1:
            parallel.data_parallel_rank = rank
        if layout != parallel.tensor_parallel_size:
            layout = parallel.tensor_parallel_size
            with set_current_vllm_config(config):
                distributed.destroy_model_parallel()
                distributed.initialize_model_parallel(layout)
        with override_packing(job["pack"]):
            model = LoadedModel.of(config)
        x, logits = model.inputs()
        context = {}
        if splits_tokens:
            context["num_tokens_across_dp"] = torch.tensor([len(part) for part in x.chunk(RANKS)])
            x, logits = x.chunk(RANKS)[rank], logits.chunk(RANKS)[rank]
        results[name] = x, logits, *model.traced(x, logits, **context)
    torch.save(results, folder / f"{rank}.pt")


if __name__ == "__main__":
    no_gpu.activate()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        main(Path(sys.argv[1]), int(sys.argv[2]))
