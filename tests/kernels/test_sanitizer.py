"""NVIDIA's compute-sanitizer finds no bad access and no race in any kernel.

Use 2026.4 or later, as in the package nvidia-cuda-sanitizer-api. 2025.3 cannot follow TMA loads, and takes the start
of Triton's worker warps for a race.
"""

import os
import shutil
import subprocess
import sys

import pytest

from tests.kernels.plans import ON_HOPPER
from tests.kernels.sanitized import CASES
from tests.kernels.test_compile import ROOT, kernels_in, offline

KERNELS = kernels_in("", "flat", "lists", "rowwise")
SUMMARIES = {"racecheck": ": 0 hazards displayed (0 errors, 0 warnings)", "memcheck": "ERROR SUMMARY: 0 errors"}
WITH_SANITIZER = [*ON_HOPPER, pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the sanitizer")]


def sanitize(tool, case):
    command = ["compute-sanitizer", "--tool", tool, "--check-tensor-ops", "yes"]
    for name in {kernel.rpartition(".")[2] for kernel in KERNELS}:
        command += ["--kernel-name", f"kne={name}"]
    command += [sys.executable, "-m", "tests.kernels.sanitized", case]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # An overrun in a cached block would not show.
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_cases_launch_every_kernel():
    assert set(offline(module="sanitized")) == KERNELS


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("tool", [pytest.param(tool, marks=WITH_SANITIZER) for tool in SUMMARIES])
def test_clean(tool, case):
    result = sanitize(tool, case)
    assert result.returncode == 0, result.stdout + result.stderr
    assert SUMMARIES[tool] in result.stdout, result.stdout


@pytest.mark.parametrize("tool", [pytest.param("memcheck", marks=WITH_SANITIZER)])
def test_an_overrun_of_one_row_is_found(tool):
    assert "Invalid __global__" in sanitize(tool, "overrun").stdout
