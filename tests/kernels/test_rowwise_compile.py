"""Softmax and smooth-quant compile for each GPU family, on a machine that has none."""

import json
import os
import subprocess
import sys

import pytest

from tests.kernels.offline import TARGETS
from tests.kernels.test_compile import ROOT


@pytest.mark.parametrize("arch", TARGETS)
def test_kernels_fit_and_load_16_bytes_at_a_time(arch):
    command = [sys.executable, "-m", "tests.kernels.offline_rowwise", arch]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]
    calls = json.loads(result.stdout)
    assert [len(calls[name]) for name in ("swept", "split", "merged")] == [1, 2, 3]
    for name, kernels in calls.items():
        for kernel in kernels:
            assert kernel["shared"] <= TARGETS[arch][1].shared_memory, name
            assert kernel["threads"] <= 1024, name
        assert kernels[0]["wide_loads"], name
        assert kernels[-1]["wide_loads"], name
