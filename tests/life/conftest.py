import importlib.util

import pytest

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="package")
def fleet(tmp_path_factory):
    from tests.life.fleet import running

    with running(tmp_path_factory.mktemp("fleet")) as engines:
        yield engines
