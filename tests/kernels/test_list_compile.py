"""The kernels over problem lists compile for each GPU family, on a machine that has none."""

import json
import os
import subprocess
import sys

from tests.kernels.offline import TARGETS
from tests.kernels.test_compile import ROOT

GEMMS = {"ck_moe.lists.portable.portable_kernel", "ck_moe.lists.flatmm.flatmm_list_kernel"}
HELPERS = {
    "ck_moe.lists.upload._upload_kernel",
    "ck_moe.lists.portable.sum_parts_kernel",
    "ck_moe.lists.repack._repack_kernel",
}


def compile_offline():
    command = [sys.executable, "-m", "tests.kernels.offline_list"]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout)


def test_kernels_fit_load_16_bytes_at_a_time_and_serve_other_sizes():
    reports = compile_offline()
    for arch, (_, device) in TARGETS.items():
        report = reports[arch]
        hopper = {"ck_moe.lists.hopper.hopper_kernel"} if arch == "sm90" else set()
        assert {kernel["name"] for kernel in report["kernels"]} == GEMMS | HELPERS | hopper
        for kernel in report["kernels"]:
            assert kernel["shared"] <= device.shared_memory, (arch, kernel)
            assert kernel["wide_loads"] or kernel["name"] in HELPERS, (arch, kernel)
        assert report["recompiled"] == [], arch
