"""`check` finds this machine's GPU, and its stand-in builds the layers that the real one gets."""

import pytest
import torch

from tests.check.agreement import assert_agrees
from tests.check.checks import run_apart
from tests.plugin.folders import load

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("check"), pytest.mark.usefixtures("config")]

# A source, and its dtype. The last is handed back.
CASES = [
    *((name, "bfloat16") for name in ("unaligned", "transposed", "fp8-block", "gpt-oss")),
    ("per-expert", "float32"),
]


@pytest.fixture(scope="module")
def verdicts(sources, tmp_path_factory):
    jobs = {name: [sources(name), "--json", "--dtype", dtype] for name, dtype in CASES}
    return run_apart(jobs, tmp_path_factory.mktemp("verdicts"))


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_auto_does_what_check_said(sources, verdicts, name, dtype):
    verdict = verdicts[name].json
    assert (verdict["gpu"]["name"], verdict["gpu"]["source"]) == (torch.cuda.get_device_name(0), "found")
    assert_agrees(verdict, load(sources(name), "auto", dtype=dtype))
