"""The contiguous and masked flatmm on Hopper: the MoE layer's down GEMM, with rows in order and another epilogue."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ck_moe.feeder import Sources
from ck_moe.flat.epilogue import Extras
from ck_moe.grouped_hopper import run_ring
from ck_moe.grouped_output import Targets


@gluon.jit(do_not_specialize=["groups"])
def hopper_kernel(
    a: tma.tensor_descriptor,
    weight_tiles: tma.tensor_descriptor,
    scale_tiles: tma.tensor_descriptor,
    a_scales: gl.tensor,
    weights: gl.tensor,
    out: gl.tensor,
    extras: Extras,
    tiles: gl.tensor,
    live_tiles: gl.tensor,
    claimed: gl.tensor,
    groups: gl.tensor,
    W: gl.constexpr,
    PLAN: gl.constexpr,
    GEMM: gl.constexpr,
) -> None:
    sources = Sources(a, weight_tiles, a_scales, scale_tiles, weights, None)
    targets = Targets(None, None, out, None, None, None, extras)
    run_ring(sources, (tiles, live_tiles, claimed), targets, groups, W, None, PLAN, GEMM)
