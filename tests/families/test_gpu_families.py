"""Each family in bfloat16 through vLLM's engine on a GPU, with and without the plugin, against transformers."""

import contextlib
import functools
import itertools
from types import SimpleNamespace

import numpy
import pytest
import torch

from tests.families.catalog import ENVIRONMENT, FAMILIES, engine_job, write_family
from tests.families.support_table import assert_gap_as_claimed, assert_ran_as_claimed
from tests.plugin.run_engine import Engines
from tests.plugin.scoring import Scored, differences, score_with_transformers

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu-families")]

# Each share of the families has a process, which runs them with the plugin and then without.
SHARES = [share.tolist() for share in numpy.array_split(list(FAMILIES), 5)]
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
AS_THEY_FINISH = [family for turn in itertools.zip_longest(*SHARES) for family in turn if family]
every_family = pytest.mark.parametrize("family", AS_THEY_FINISH)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder, models, processes = tmp_path_factory.mktemp("families"), {}, {}

    def result(family, mode):
        return processes[family].result(f"{family}-{mode}")

    @functools.cache
    def measured(family, mode):
        return _Gaps(models[family], result(family, mode)["scored"])

    with contextlib.ExitStack() as stack:
        for index, share in enumerate(SHARES):
            models |= {family: write_family(folder, family) for family in share}
            jobs = {
                f"{family}-{mode}": engine_job(models[family], BATCHES, **OPTIONS) | {"mode": mode}
                for mode in ("require", "off")
                for family in share
            }
            running = stack.enter_context(Engines(jobs, "require", folder / str(index), **ENVIRONMENT))
            processes |= dict.fromkeys(share, running)
        yield SimpleNamespace(result=result, gaps=measured)


class _Gaps:
    """From transformers in float32, for each token of an engine's batches."""

    def __init__(self, model, batches):
        scored = [Scored(*pair) for batch in batches for pair in batch]
        self._score = functools.partial(score_with_transformers, model, [each.tokens for each in scored])
        self._exact, self._sizes = self._score(), [sum(len(logprobs) for _, logprobs in batch) for batch in batches]
        self.of_engine = differences(scored, self._exact)

    def medians_over_those_of_transformers_bfloat16(self):
        """For each batch. In so few tokens, a flipped near-tie in the router would decide a mean."""
        theirs = differences(self._score(torch.bfloat16), self._exact)
        batches = zip(self.of_engine.split(self._sizes), theirs.split(self._sizes), strict=True)
        return [(engine.median() / bfloat16.median()).item() for engine, bfloat16 in batches]


@every_family
def test_our_kernels_are_as_close_to_float32_as_transformers_own_bfloat16(engines, family):
    assert_ran_as_claimed(family, engines.result(family, "require"))
    gaps = engines.gaps(family, "require")
    ratios = gaps.medians_over_those_of_transformers_bfloat16()
    print(f"mean gap {gaps.of_engine.mean():.3g}, ratios", *(f"{ratio:.2f}" for ratio in ratios))
    assert max(ratios) <= 1.5


@every_family
def test_the_mean_gap_is_as_small_as_stocks(engines, family):
    assert engines.result(family, "off")["calls"] == [{}]
    ours, stock = (engines.gaps(family, mode).of_engine.mean() for mode in ("require", "off"))
    print(f"mean gap {ours:.3g}, and stock's {stock:.3g}")
    assert ours <= 1.5 * stock


@every_family
def test_the_documented_gaps_are_the_measured_ones(engines, family):
    for mode, column in (("require", "H100, ck-moe"), ("off", "H100, stock")):
        assert_gap_as_claimed(family, column, engines.gaps(family, mode).of_engine.mean().item())
