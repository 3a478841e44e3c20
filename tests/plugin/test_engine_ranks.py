"""Two ranks of vLLM's real engine with no GPU, on tiny models, against transformers."""

from dataclasses import replace
from typing import NamedTuple

import pytest

import no_gpu
from tests.plugin.checkpoints import CASES, Checkpoint
from tests.plugin.processes import RANKS, on_two_ranks
from tests.plugin.scoring import Scored, assert_as_close_as_bfloat16, differences, gaps, random_prompts
from tiny_model import VOCABULARY, make_tiny_model

pytestmark = pytest.mark.xdist_group("engine-ranks")

EXACT = {"dtype": "float32"}
TP = {"tensor_parallel_size": RANKS}
EP = TP | {"enable_expert_parallel": True}
DP_EP = {"data_parallel_size": RANKS, "enable_expert_parallel": True}
LOW_LATENCY = DP_EP | {"all2all_backend": "deepep_low_latency"}
# The window is as long as the interval, so every step is recorded. The test calls for the rearrangement itself.
_BALANCER = {"num_redundant_experts": 2, "use_async": False, "window_size": 100, "step_interval": 100}
EPLB = {"enable_eplb": True, "eplb_config": _BALANCER | {"communicator": "torch_gloo"}}


class Job(NamedTuple):
    model: str  # a family of tiny models, or one of CASES
    options: dict
    kernel: str
    pack: bool = False


# GLM-4.5 has a shared expert, and sizes that fit no tile and no all-to-all library. gpt-oss has a loader of its own.
JOBS = {
    "tp2": Job("glm4_moe", TP | EXACT, "fused_moe"),
    "ep2": Job("glm4_moe", EP | EXACT, "fused_moe"),
    "dp2-ep": Job("glm4_moe", DP_EP | EXACT, "fused_experts"),
    "ep2-eplb": Job("glm4_moe", EP | EPLB | EXACT, "fused_experts"),
    "dp2-ep-eplb": Job("glm4_moe", DP_EP | EPLB | EXACT, "fused_experts"),
    "low-latency-eplb": Job("glm4_moe", LOW_LATENCY | EPLB | EXACT, "batched_experts"),
    "low-latency-eplb-12-bit": Job("glm4_moe", LOW_LATENCY | EPLB, "batched_experts", pack=True),
    "low-latency-eplb-fp8": Job("fp8-block", LOW_LATENCY | EPLB, "batched_experts"),
    "low-latency-eplb-int4": Job("int4-zeros", LOW_LATENCY | EPLB, "batched_experts"),
    "low-latency-mxfp4": Job("gpt-oss", LOW_LATENCY, "batched_experts"),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each model's folder, and that of the weights that it stands for."""

    def write(name):
        folder = tmp_path_factory.mktemp("models") / name
        if name not in CASES:
            return make_tiny_model(folder, name), folder
        return folder, Checkpoint.write(replace(CASES[name], intermediate=128), folder).dequantized

    return {name: write(name) for name in {job.model for job in JOBS.values()}}


@pytest.fixture(scope="module")
def ranks(models, tmp_path_factory):
    def describe(job):
        # Data-parallel ranks get unequal batches, and a median needs more tokens than a maximum.
        lengths = [[9, 3], [5]] if "dtype" in job.options else [[30, 3], [25]]
        prompts = [random_prompts(each, VOCABULARY, seed) for seed, each in enumerate(lengths)]
        prompts = prompts if "data_parallel_size" in job.options else RANKS * prompts[:1]
        options = no_gpu.ENGINE_OPTIONS | job.options
        return {"model": str(models[job.model][0]), "options": options, "prompts": prompts, "pack": job.pack}

    jobs = {name: describe(job) for name, job in JOBS.items()}
    return on_two_ranks("tests.plugin.run_engine_rank", jobs, tmp_path_factory.mktemp("engines"))


def _scored(ranks, name, key="scored"):
    return [Scored(*pair) for results in ranks for pair in results[name][key]]


@pytest.mark.parametrize("name", JOBS)
def test_our_kernels_give_transformers_answers(models, ranks, name):
    job = JOBS[name]
    assert [set(results[name]["calls"]) for results in ranks] == RANKS * [{job.kernel}]
    assert all(("in 12 bits" in results[name]["summary"]) == job.pack for results in ranks)
    if "dtype" in job.options:
        assert gaps(models[job.model][1], _scored(ranks, name)).max() < 1e-4
    else:
        assert_as_close_as_bfloat16(models[job.model][1], _scored(ranks, name), fp8_inputs="fp8" in job.model)


@pytest.mark.parametrize("name", [name for name in JOBS if "eplb" in name])
def test_the_answers_stay_once_experts_have_moved_between_ranks(models, ranks, name):
    before, after = ranks[0][name]["placements"]
    slots = len(before[0]) // RANKS
    assert any(set(new[:slots]) - set(old[:slots]) for old, new in zip(before, after, strict=True))
    folder, scored, rescored = models[JOBS[name].model][1], _scored(ranks, name), _scored(ranks, name, "rescored")
    assert [each.tokens for each in rescored] == [each.tokens for each in scored]
    if "dtype" in JOBS[name].options:
        assert gaps(folder, rescored).max() < 1e-4
    else:  # Not bit for bit, as the interpreter's sums depend on a row's place in its tile.
        assert differences(rescored, scored).mean() < gaps(folder, scored).mean() / 4
