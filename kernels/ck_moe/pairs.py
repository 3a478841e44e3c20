"""Arithmetic on two 16-bit floats in one int32, which is how a tensor core takes its register operand.

On Hopper each function is one instruction. Elsewhere, and in the interpreter, it is spelled out.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ck_moe.primitives import INTERPRETED, narrow, widen


@triton.constexpr_function
def twice(bits: int) -> int:
    """The int32 with these 16 bits in both halves."""
    return (bits * 0x10001 ^ 1 << 31) - (1 << 31)


@triton.constexpr_function
def power_of_two(exponent: int, dtype: tl.dtype) -> int:
    return dtype.exponent_bias + exponent << dtype.fp_mantissa_width


@triton.constexpr_function
def _instruction(name: str, dtype: tl.dtype) -> str:
    return f"{name}.rn.{'bf16x2' if dtype == tl.bfloat16 else 'f16x2'} $0, $1, $2{', $3' * (name == 'fma')};"


@triton.jit
def unpair(pair: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if not INTERPRETED and cuda_capability_geq(9):
        low, high = tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (tl.int16, tl.int16), True, 1)
    else:
        low, high = pair.to(tl.int16), (pair >> 16).to(tl.int16)
    return low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)


@triton.jit
def _bits(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return narrow(value, DTYPE).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def _paired(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _bits(low, DTYPE) | _bits(high, DTYPE) << 16


@triton.jit
def _widened(pair: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    low, high = unpair(tl.cast(pair, tl.int32), DTYPE)
    return widen(low), widen(high)


@triton.jit
def _arithmetic(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if not INTERPRETED and cuda_capability_geq(9):
        result = tl.inline_asm_elementwise(_instruction(NAME, DTYPE), "=r,r,r", [a, b], tl.int32, True, 1)
    else:
        a_low, a_high = _widened(a, DTYPE)
        b_low, b_high = _widened(b, DTYPE)
        if NAME == "mul":
            result = _paired(a_low * b_low, a_high * b_high, DTYPE)
        else:
            result = _paired(a_low - b_low, a_high - b_high, DTYPE)
    return result


@triton.jit
def times(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _arithmetic("mul", a, b, DTYPE)


@triton.jit
def minus(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _arithmetic("sub", a, b, DTYPE)


@triton.jit
def times_plus(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """a * b + c, rounded once. Elsewhere than on Hopper, that holds where the sum is exact in fp32."""
    if not INTERPRETED and cuda_capability_geq(9):
        result = tl.inline_asm_elementwise(_instruction("fma", DTYPE), "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    else:
        a_low, a_high = _widened(a, DTYPE)
        b_low, b_high = _widened(b, DTYPE)
        c_low, c_high = _widened(c, DTYPE)
        result = _paired(a_low * b_low + c_low, a_high * b_high + c_high, DTYPE)
    return result


@triton.jit
def rotate_left(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    if not INTERPRETED and cuda_capability_geq(9):  # LLVM takes a rotation apart if a mask follows
        result = tl.inline_asm_elementwise("shf.l.wrap.b32 $0, $1, $1, $2;", "=r,r,r", [word, BITS], tl.int32, True, 1)
    else:
        result = word << BITS | word >> 32 - BITS & (1 << BITS) - 1
    return result


@triton.jit
def offset_integers(word: tl.tensor, MASK: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Each half's masked bits as an integer, plus the power of two at which DTYPE counts in ones."""
    ONES: tl.constexpr = twice(power_of_two(DTYPE.fp_mantissa_width, DTYPE))
    if not INTERPRETED and cuda_capability_geq(9):  # ptxas would spend an instruction on each constant
        arguments = word, twice(MASK), ONES
        result = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", arguments, tl.int32, True, 1)
    else:
        result = word & twice(MASK) | ONES
    return result


@triton.jit
def extend_bytes(word: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """The word's first or second two bytes, each sign-extended to a half."""
    if not INTERPRETED and cuda_capability_geq(9):
        arguments = word, 0xB3A2 if PAIR else 0x9180
        result = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, $2;", "=r,r,r", arguments, tl.int32, True, 1)
    else:
        result = word << 24 - 16 * PAIR >> 24 & 0xFFFF | word << 16 - 16 * PAIR >> 24 << 16
    return result


@triton.jit
def zip_bytes(low: tl.tensor, high: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """The first or second two bytes of each word, as the low and the high bytes of the halves."""
    if not INTERPRETED and cuda_capability_geq(9):
        arguments = low, high, 0x7362 if PAIR else 0x5140
        result = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.int32, True, 1)
    else:
        result = extend_bytes(low, PAIR) & twice(0xFF) | (extend_bytes(high, PAIR) & twice(0xFF)) << 8
    return result
