"""The kernels over problem lists compile for each GPU family, on a machine that has none."""

from tests.kernels.offline import TARGETS
from tests.kernels.test_compile import offline

GEMMS = {"ck_moe.lists.portable.portable_kernel", "ck_moe.lists.flatmm.flatmm_list_kernel"}
HELPERS = {
    "ck_moe.lists.upload._upload_kernel",
    "ck_moe.lists.portable.sum_parts_kernel",
    "ck_moe.lists.repack._repack_kernel",
}


def test_kernels_fit_load_16_bytes_at_a_time_and_serve_other_sizes():
    reports = offline(module="offline_list")
    for arch, (_, device) in TARGETS.items():
        report = reports[arch]
        hopper = {"ck_moe.lists.hopper.hopper_kernel"} if arch == "sm90" else set()
        assert {kernel["name"] for kernel in report["kernels"]} == GEMMS | HELPERS | hopper
        for kernel in report["kernels"]:
            assert kernel["shared"] <= device.shared_memory, (arch, kernel)
            assert kernel["wide_loads"] or kernel["name"] in HELPERS, (arch, kernel)
        assert report["recompiled"] == [], arch
