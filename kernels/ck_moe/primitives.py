"""Device functions that hide the differences between Hopper, other GPUs and Triton's interpreter."""

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.language.target_info import cuda_capability_geq

from ck_moe import launch

INTERPRETED = tl.constexpr(launch.INTERPRETED)


@triton.jit
def wait_for_inputs() -> None:
    """Block until the kernel before this one is done. Until then, touch no memory but by prefetch."""
    if not INTERPRETED and cuda_capability_geq(9):
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def start_next_kernel() -> None:
    if not INTERPRETED and cuda_capability_geq(9):
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch(pointer: tl.tensor, size: tl.tensor) -> None:
    """Ask for `size` bytes, a multiple of 16, to be brought into L2. Zero or less asks for nothing.

    One thread of each warpgroup asks.
    """
    if not INTERPRETED and cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            """{.reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; and.b32 t, t, 127; setp.eq.u32 p, t, 0;
            setp.gt.and.s32 p, $2, 0, p; @p cp.async.bulk.prefetch.L2.global [$1], $2;} // $0""",
            "=r,l,r",
            [pointer.to(tl.int64), size],
            tl.int32,
            False,
            1,
        )


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    # The interpreter's own conversions are slow, and mangle subnormals.
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    if INTERPRETED and x.dtype == tl.float8e4nv:
        bits = x.to(tl.int8, bitcast=True).to(tl.int32)
        x = (bits << 20 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and tl.bfloat16 == DTYPE:  # it truncates where a GPU rounds to nearest even
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        x = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # it would multiply the bit patterns of bf16
        a, b = widen(a), widen(b)
    return tl.dot(a, b, accumulator, input_precision="ieee" if a.dtype == tl.float32 else None)


@triton.jit
def settle(product: tl.tensor) -> tl.tensor:
    """Make a loop wait for its dot. ptxas reuses the register operand of a wgmma left in flight, giving wrong sums."""
    if not INTERPRETED and cuda_capability_geq(9):
        product = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [product], tl.float32, True, 1)
    return product


@triton.jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    if not INTERPRETED and cuda_capability_geq(8):
        # What Triton emits, less its handling of subnormals, which triples the cost of a GEMM's epilogue.
        y = tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;",
            "=f,f",
            [z * -1.4426950408889634],
            tl.float32,
            True,
            1,
        )
    else:
        y = 1.0 / (1.0 + tl.exp(-z))
    return y


@triton.constexpr_function
def _is_gluon(kind: tl.dtype) -> bool:
    return hasattr(kind, "layout")


@triton.jit
def laid_out_like(x: tl.tensor, model: tl.tensor) -> tl.tensor:
    """Gluon wants to be told what Triton works out for itself."""
    if not INTERPRETED and _is_gluon(model.type):
        x = gl.convert_layout(x, model.type.layout)
    return x


@triton.jit
def below(index: tl.tensor, LIMIT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A mask for blocks that walk up to LIMIT; it compiles to nothing when they fit exactly."""
    return (index < LIMIT) | (tl.constexpr(LIMIT) % BLOCK == 0)
