"""Each family in bfloat16 through vLLM's engine on a GPU, with and without the plugin, against transformers."""

import contextlib
from types import SimpleNamespace

import numpy
import pytest

from tests.families.catalog import ENVIRONMENT, FAMILIES, engine_job, write_family
from tests.families.support_table import assert_gap_as_claimed, assert_ran_as_claimed
from tests.plugin.run_engine import Engines
from tests.plugin.scoring import Scored, assert_as_close_as_bfloat16, gaps

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu-families")]

PROCESSES = 5
OPTIONS = {
    "dtype": "bfloat16",
    "attention_backend": "TRITON_ATTN",
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 256,
    "gpu_memory_utilization": 0.02,
    "kv_cache_memory_bytes": 64 << 20,
    "kernel_config": {"enable_jit_warmup": False},  # vLLM's own, for kernels that these requests never need
}
# One token a step, which the experts' kernel routes itself; a small batch; a middling one; and prefill.
BATCHES = [([2], 240), ([2] * 12, 32), ([2] * 32, 12), ([250] * 3, 1)]
every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder, models, processes = tmp_path_factory.mktemp("families"), {}, {}
    with contextlib.ExitStack() as stack:
        for index, share in enumerate(numpy.array_split(list(FAMILIES), PROCESSES)):
            models |= {family: write_family(folder, family) for family in share.tolist()}
            jobs = {
                f"{family}-{mode}": engine_job(models[family], BATCHES, **OPTIONS) | {"mode": mode}
                for mode in ("require", "off")
                for family in share.tolist()
            }
            running = stack.enter_context(Engines(jobs, "require", folder / str(index), **ENVIRONMENT))
            processes |= dict.fromkeys(jobs, running)

        def result(family, mode="require"):
            return processes[f"{family}-{mode}"].result(f"{family}-{mode}")

        def batches(family, mode="require"):
            return [[Scored(*pair) for pair in batch] for batch in result(family, mode)["scored"]]

        yield SimpleNamespace(models=models, result=result, batches=batches)


def _mean_gap(model, batches):
    return gaps(model, [scored for batch in batches for scored in batch]).mean().item()


@every_family
def test_our_kernels_run_what_the_support_table_says(engines, family):
    assert_ran_as_claimed(family, engines.result(family))


@every_family
def test_each_batch_is_as_close_to_float32_as_transformers_own_bfloat16(engines, family):
    for batch in engines.batches(family):
        assert_as_close_as_bfloat16(engines.models[family], batch)


@every_family
def test_the_mean_gap_is_as_small_as_stocks(engines, family):
    assert engines.result(family, "off")["calls"] == [{}]
    ours, stock = (_mean_gap(engines.models[family], engines.batches(family, mode)) for mode in ("require", "off"))
    assert ours <= 1.5 * stock


@every_family
@pytest.mark.parametrize(("mode", "column"), [("require", "H100, ck-moe"), ("off", "H100, stock")])
def test_the_documented_gap_is_the_measured_one(engines, family, mode, column):
    assert_gap_as_claimed(family, column, _mean_gap(engines.models[family], engines.batches(family, mode)))
