"""Softmax and smooth-quant compile for each GPU family, on a machine that has none."""

import pytest

from tests.kernels.offline import TARGETS
from tests.kernels.test_compile import offline


@pytest.mark.parametrize("arch", TARGETS)
def test_kernels_fit_and_load_16_bytes_at_a_time(arch):
    calls = offline(arch, module="offline_rowwise")
    assert [len(calls[name]) for name in ("swept", "split", "merged")] == [1, 2, 3]
    for name, kernels in calls.items():
        for kernel in kernels:
            assert kernel["shared"] <= TARGETS[arch][1].shared_memory, name
            assert kernel["threads"] <= 1024, name
        assert kernels[0]["wide_loads"], name
        assert kernels[-1]["wide_loads"], name
