"""`check` against the plugin itself, on models that vLLM's loader has really loaded."""

from dataclasses import asdict

import pytest
import torch

from tests.check.jobs import LOADED, PACK
from tests.conftest import HAS_GPU
from tests.plugin.folders import load
from vllm_ck_moe.report import alike, describe_model, summary

pytestmark = [pytest.mark.xdist_group("check"), pytest.mark.usefixtures("config")]


def assert_agrees(verdict, model):
    reports = describe_model(model)
    groups = [{"layers": names} | asdict(report) for report, names in alike(reports).items()]
    if not HAS_GPU:  # The interpreter would look for tables under a name of its own.
        for group in groups:
            group["table_name"] = group["table_name"].replace("interpreterx4", "sm90x132")
    assert (verdict["summary"], verdict["groups"]) == (summary(reports), groups)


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


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "options"), [("this gpu", {}), ("handed back", {"dtype": "float32"})])
def test_auto_on_this_machines_gpu(jobs, outcomes, name, options):
    verdict = outcomes[name].json
    assert (verdict["gpu"]["name"], verdict["gpu"]["source"]) == (torch.cuda.get_device_name(0), "found")
    assert_agrees(verdict, load(jobs[name][0], "auto", **options))
