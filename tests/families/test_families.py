"""Each family through vLLM's real engine with no GPU, against transformers.

The runs are in float32, where the match is close: in bfloat16 a near-tie in the router changes the result.
"""

import functools
from types import SimpleNamespace

import pytest

import no_gpu
from ck_moe_weights import convert
from tests.families.catalog import ENVIRONMENT, FAMILIES, engine_job, write_family
from tests.families.support_table import assert_gap_as_claimed, assert_ran_as_claimed, table
from tests.plugin.run_engine import Engines
from tests.plugin.scoring import Scored, gaps

pytestmark = pytest.mark.xdist_group("families")

# The prompts take the grouped kernels, and the next step the one-kernel form.
BATCHES = [([36, 3], 2)]
OPTIONS = no_gpu.ENGINE_OPTIONS | {"dtype": "float32"}
TOLERANCE = 1e-4
every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    models = {family: write_family(folder, family) for family in FAMILIES}
    for family in FAMILIES:
        models[f"{family}-converted"] = folder / f"{family}-converted"
        convert(models[family], models[f"{family}-converted"])
    jobs = {name: engine_job(model, BATCHES, **OPTIONS) for name, model in models.items()}
    with Engines(jobs, "require", folder, on_gpu=False, **ENVIRONMENT) as running:

        @functools.cache
        def gaps_of(family):
            return gaps(models[family], [Scored(*pair) for pair in running.result(family)["scored"][0]])

        yield SimpleNamespace(result=running.result, gaps=gaps_of)


@every_family
def test_our_kernels_run_what_the_support_table_says(engines, family):
    assert_ran_as_claimed(family, engines.result(family))


@every_family
def test_log_probabilities_match_transformers(engines, family):
    assert engines.gaps(family).max() < TOLERANCE


@every_family
def test_the_documented_gap_is_the_measured_one(engines, family):
    assert_gap_as_claimed(family, "No GPU, float32", engines.gaps(family).mean().item())


@every_family
def test_a_converted_folder_gives_the_same_result(engines, family):
    assert engines.result(f"{family}-converted") == engines.result(family)


@pytest.mark.parametrize("heading", ["Support", "Accuracy"])
def test_the_tables_list_the_tested_families_and_no_others(heading):
    assert list(table(heading)) == list(FAMILIES)
