import pytest
import torch

from tests.kernels import plans


@pytest.fixture(autouse=True)
def _seeded_and_tidy():
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()  # Several test processes share one GPU.


@pytest.fixture(params=plans.PATHS, scope="session")
def plan(request):
    """Each way of running the experts, forced whatever the tables say."""
    return request.param


@pytest.fixture(params=plans.GROUPED_PATHS, scope="session")
def grouped_plan(request):
    """The paths that take any token count."""
    return request.param
