"""Compiles the kernels over problem lists with no GPU: `python -m tests.kernels.offline_list` prints JSON."""

import json

import torch
import triton

import ck_moe
from ck_moe.launch import recording
from tests.kernels.offline import TARGETS, CompileOnlyDriver, compile_all, meta

FP8 = torch.float8_e4m3fn


def gemm(groups, side, dtype=torch.bfloat16, transposed=(False, True), **options):
    square = meta(side, side, dtype=dtype)
    ck_moe.grouped_gemm(*([square.T if each else square] * groups for each in transposed), **options)


def flatmm(dtype, groups=2, rows=16):
    weights = ck_moe.shuffle_weights(meta(256, 256, dtype=dtype), meta(256), meta(256))
    by_row = {"a_scales": meta(rows, 3 - dtype.itemsize), "multiply": meta(rows, 256), "add": meta(rows, 256)}
    a = meta(rows, 256, dtype=dtype)
    ck_moe.flatmm_list([a] * groups, [weights] * groups, **{name: [each] * groups for name, each in by_row.items()})


def compiled(device, calls):
    with recording(device) as launches:
        calls()
    return {binary.hash: (f"{source.__module__}.{source.__name__}", binary) for source, binary in compile_all(launches)}


def first_calls():
    gemm(2, 63, split_k=9)
    ck_moe.grouped_gemm_persistent(meta(64), meta(64), meta(4096, 4096), meta(2, 12, dtype=torch.int64))
    gemm(2, 4096, FP8)
    flatmm(FP8)


def calls_of_other_sizes():
    for groups, side in ((1, 16), (2, 17)):
        gemm(groups, side, split_k=side)
        flatmm(FP8, groups, side)
        gemm(groups, 8192 + 16 * side, FP8)


def summary(name, binary):
    assembly = binary.asm["ptx" if "ptx" in binary.asm else "amdgcn"]
    wide_loads = any(word in assembly for word in ("cp.async", "load_dwordx4"))
    return {"name": name, "shared": binary.metadata.shared, "wide_loads": wide_loads}


def report(arch):
    target, device = TARGETS[arch]
    driver = CompileOnlyDriver(target)
    driver.get_current_device = lambda: list(TARGETS).index(arch)  # Triton keeps a target for each device
    triton.runtime.driver.set_active(driver)
    first, later = compiled(device, first_calls), compiled(device, calls_of_other_sizes)
    assert all(binary.metadata.target == target for _, binary in first.values())
    recompiled = [name for key, (name, _) in later.items() if key not in first]
    return {"kernels": [summary(*each) for each in first.values()], "recompiled": recompiled}


if __name__ == "__main__":
    print(json.dumps({arch: report(arch) for arch in TARGETS}))
