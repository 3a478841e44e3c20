"""`check` against the plugin itself, on models that vLLM's loader has really loaded."""

import pytest

from tests.check.agreement import assert_agrees
from tests.check.jobs import LOADED, PACK
from tests.plugin.folders import load

pytestmark = [pytest.mark.xdist_group("check"), pytest.mark.usefixtures("config")]


@pytest.mark.parametrize("name", LOADED)
def test_a_loaded_model_runs_as_check_said(jobs, outcomes, name):
    folder, *_, environment = jobs[name]
    verdict = outcomes[name].json
    assert (outcomes[name].status, verdict["ok"], verdict["fault"], verdict["notes"]) == (0, True, None, [])
    assert_agrees(verdict, load(folder, pack=PACK.items() <= environment.items()))


def test_require_stops_with_the_line_that_check_gave(jobs, outcomes):
    with pytest.raises(RuntimeError, match="--moe-backend triton was asked for") as stop:
        load(jobs["required in vain"][0], moe_backend="triton")
    outcome = outcomes["required in vain"]
    assert (outcome.status, outcome.json["fault"]) == (1, f"start-up would stop: {stop.value}")
