"""Kernels run natively where there is a GPU, and in Triton's interpreter where there is none."""

import os
import tempfile

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this as each kernel is defined, so it must be set before ck_moe is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    from no_gpu.interpreter import skip_wasted_work

    skip_wasted_work()
# A developer's own tuned tables must not reach the tests.
os.environ["XDG_CONFIG_HOME"] = os.path.join(tempfile.gettempdir(), "ck-moe-tests")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
