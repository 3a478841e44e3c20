import importlib.util

import pytest

from tests.plugin.conftest import _one_rank, checkpoints, config, sources  # noqa: F401

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_agreement.py", "test_on_gpu.py", "test_verdicts.py"]


@pytest.fixture(scope="package")
def jobs(tmp_path_factory, sources):  # noqa: F811
    from tests.check.jobs import all_jobs

    return all_jobs(tmp_path_factory.mktemp("models"), sources)


@pytest.fixture(scope="package")
def outcomes(jobs, tmp_path_factory):
    from tests.check.checks import run_apart

    return run_apart(jobs, tmp_path_factory.mktemp("outcomes"))
