"""Compiles softmax and smooth-quant with no GPU: `python -m tests.kernels.offline_rowwise ARCH` prints JSON."""

import json
import re
import sys

import torch
import triton

import ck_moe
from ck_moe.launch import recording
from tests.kernels.offline import TARGETS, CompileOnlyDriver, compile_all, meta

SOFTMAXES = {
    "held": ((65536, 1000), 1),
    "swept": ((2048, 131072), 1),
    "ragged": ((2048, 50257), 1),
    "split": ((4, 131072), 1),
    "merged": ((1 << 18, 64), 0),
    "middle-axis": ((64, 500, 1000), 1),
    "two-axes": ((64, 32, 64, 200), (1, 3)),
}


def calls(device):
    """Between them, these launch every kernel of the two ops."""
    for name, (shape, dims) in SOFTMAXES.items():
        yield name, lambda shape=shape, dims=dims: ck_moe.softmax(meta(*shape), dims)
    yield "int8-wide-rows", lambda: ck_moe.smooth_quant(meta(64, 20000), meta(20000))
    options = {"dtype": torch.int8 if device.arch == "sm80" else torch.float8_e4m3fn, "group": 128}
    yield (
        "groups",
        lambda: ck_moe.smooth_quant(meta(64, 2880), meta(8, 2880), meta(64, 2, dtype=torch.int32), **options),
    )


def compile_call(call, device):
    with recording(device) as launches:
        call()
    for _, compiled in compile_all(launches):
        yield {
            "shared": compiled.metadata.shared,
            "threads": compiled.metadata.num_warps * compiled.metadata.target.warp_size,
            "wide_loads": len(re.findall(r"ld\.global\S*\.v4\.b32|_load_dwordx4", compiled.asm[_assembly(device)])),
        }


def _assembly(device):
    return "ptx" if device.arch.startswith("sm") else "amdgcn"


if __name__ == "__main__":
    target, device = TARGETS[sys.argv[1]]
    triton.runtime.driver.set_active(CompileOnlyDriver(target))
    print(json.dumps({name: list(compile_call(call, device)) for name, call in calls(device)}))
