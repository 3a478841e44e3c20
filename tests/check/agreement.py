from dataclasses import asdict

from tests.conftest import HAS_GPU
from vllm_ck_moe.report import alike, describe_model, summary


def assert_agrees(verdict, model):
    reports = describe_model(model)
    groups = [{"layers": names} | asdict(report) for report, names in alike(reports).items()]
    if not HAS_GPU:  # The interpreter would look for tables under a name of its own.
        for group in groups:
            group["table_name"] = group["table_name"].replace("interpreterx4", "sm90x132")
    assert (verdict["summary"], verdict["groups"]) == (summary(reports), groups)
