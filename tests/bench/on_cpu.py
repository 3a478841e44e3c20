"""Builds our side of the benchmark in each format with no GPU, and prints its errors as JSON.

It needs a process of its own, in which to choose vLLM's platform.
"""

import json
import sys
from pathlib import Path

from ck_moe_weights import QUANTIZATIONS, MoEShape
from vllm_ck_moe.bench.shapes import PACKED, PLAIN, Job

SHAPE = MoEShape(4, 2, 256, 128)
GPT_OSS = MoEShape(4, 2, 160, 96, activation="swigluoai", expert_bias=True)
JOBS = [
    *(Job(format, SHAPE, tokens=(3,), format=format) for format in (PLAIN, PACKED, *QUANTIZATIONS)),
    *(Job(f"gpt-oss {format}", GPT_OSS, tokens=(3,), format=format) for format in (PLAIN, PACKED, "mxfp4")),
    Job("a cut through a block", MoEShape(4, 2, 256, 192), tokens=(3,), format="fp8-block"),
    Job("fp16", SHAPE, "float16", tokens=(3,), format="int4-zp"),
]


def error(job, folder):
    import torch

    from no_gpu.platform import build_cuda_routers
    from vllm_ck_moe.bench.layers import VllmLayer, vllm_context
    from vllm_ck_moe.bench.workload import Workload, random_layer

    build_cuda_routers()
    folder.mkdir()
    with vllm_context(job, folder, torch.device("cpu")):
        torch.manual_seed(0)
        layer = random_layer(job, "cpu")
        workload = Workload.random(layer, *job.tokens)
        return workload.error(VllmLayer(layer, 0, ours=True)(workload.x, workload.logits[-1])).worst_row


if __name__ == "__main__":
    import no_gpu

    no_gpu.activate()
    print(json.dumps({job.name: error(job, Path(sys.argv[1], str(index))) for index, job in enumerate(JOBS)}))
