"""Compiles the kernels over problem lists with no GPU: `python -m tests.kernels.offline_list ARCH` prints JSON."""

import json
import sys

import torch
import triton

import ck_moe
from ck_moe.launch import recording
from tests.kernels.offline import TARGETS, CompileOnlyDriver, meta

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
    kernels = [(each.kernel, each.kernel.warmup(*each.args, grid=each.grid, **each.options)) for each in launches]
    return {binary.hash: (f"{source.__module__}.{source.__name__}", binary) for source, binary in kernels}


def first_calls():
    gemm(2, 64, split_k=2)
    gemm(2, 4096, transposed=(True, False))
    gemm(2, 4096, FP8)
    flatmm(FP8)


def calls_of_other_sizes():
    for groups, side in ((1, 16), (3, 17)):
        gemm(groups, side, split_k=side)
        flatmm(FP8, groups, side)
        gemm(groups, 8192 + 16 * side, FP8)


def summary(name, binary):
    assembly = binary.asm["ptx" if "ptx" in binary.asm else "amdgcn"]
    wide_loads = any(word in assembly for word in ("cp.async", "load_dwordx4"))
    return {"name": name, "shared": binary.metadata.shared, "wide_loads": wide_loads}


if __name__ == "__main__":
    target, device = TARGETS[sys.argv[1]]
    triton.runtime.driver.set_active(CompileOnlyDriver(target))
    first, later = compiled(device, first_calls), compiled(device, calls_of_other_sizes)
    recompiled = [name for key, (name, _) in later.items() if key not in first]
    print(json.dumps({"kernels": [summary(*each) for each in first.values()], "recompiled": recompiled}))
