"""Every kernel compiles for each GPU family, on a machine that has none."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ck_moe
from tests.kernels.offline import TARGETS

ROOT = Path(__file__).parents[2]
FOR_HOPPER_PLANS = {"ck_moe.tile_table._ids_kernel", "ck_moe.batched_inputs._inputs_kernel"}


def offline(*arguments, module="offline"):
    command = [sys.executable, "-m", f"tests.kernels.{module}", *arguments]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout)


def kernels_in(*packages, languages="triton|gluon"):
    """A kernel is a jitted function whose name ends in `kernel`."""
    pattern = re.compile(rf"@(?:{languages})\.jit(?:\([^)]*\))?\ndef (?!start_next_kernel)(\w*kernel)\(")
    return {
        ".".join(filter(None, ["ck_moe", package, file.stem, name]))
        for package in packages
        for file in (Path(ck_moe.__file__).parent / package).glob("*.py")
        for name in pattern.findall(file.read_text())
    }


def kernels_in_the_source(arch):
    """`lists` and `rowwise` have tests of their own."""
    return kernels_in("", "flat") if arch == "sm90" else kernels_in("", "flat", languages="triton") - FOR_HOPPER_PLANS


@pytest.mark.parametrize("arch", TARGETS)
def test_every_kernel_compiles_and_fits_in_shared_memory(arch):
    shared_memory = offline(arch, "compile")
    assert shared_memory.keys() == kernels_in_the_source(arch)
    assert max(shared_memory.values()) <= TARGETS[arch][1].shared_memory, shared_memory


@pytest.mark.parametrize("arch", ["sm90", "sm80"])
def test_warm_up_asks_for_every_kernel_that_a_later_call_needs(arch):
    assert offline(arch, "warm-up") == []
