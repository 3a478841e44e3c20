"""The quantized weight formats. Each says how its scales are stored, and how two codes become two 16-bit floats.

A word holds pairs of codes: 8-bit ones in neighbouring bytes, 4-bit ones at the same place in each half of the word.
12-bit codes take a word from each of three planes. 8-bit weights decode exactly, and their scales multiply the
products. The others take their scale as they decode.
"""

from typing import Any, ClassVar

import torch
import triton
import triton.language as tl

from ck_moe.pairs import extend_bytes, minus, offset_integers, power_of_two, times, twice, zip_bytes
from ck_moe.twelve_bit import LARGEST_SHIFT

# mxfp4 decodes to weights this many powers of two too small, so that one bf16 can hold a scale and the change of bias.
_MX_HEADROOM = tl.constexpr(32)


@triton.jit
def _decode_fp8(word: tl.tensor, scale: tl.tensor, PAIR: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Move the fields to their places in the wider float, then make up for its larger exponent bias."""
    SHIFT: tl.constexpr = DTYPE.fp_mantissa_width - 3
    fields = extend_bytes(word, PAIR) << SHIFT & twice(0x8000 | 0x7F << SHIFT)
    return times(fields, twice(power_of_two(DTYPE.exponent_bias - 7, DTYPE)), DTYPE)


@triton.jit
def _decode_int8(word: tl.tensor, scale: tl.tensor, PAIR: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    codes = extend_bytes(word, PAIR)
    return minus(offset_integers(codes, 0x7F, DTYPE), offset_integers(codes, 0x80, DTYPE), DTYPE)


@triton.jit
def _decode_int4(word: tl.tensor, scale: tl.tensor, PAIR: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if scale.dtype == tl.int32:
        zero = offset_integers((scale >> 16) * 0x10001, 31, DTYPE)
    else:
        zero = twice(power_of_two(DTYPE.fp_mantissa_width, DTYPE) + 8)
    codes = offset_integers(word >> 4 * PAIR, 15, DTYPE)
    return times(minus(codes, zero, DTYPE), scale.to(tl.uint16).to(tl.int32) * 0x10001, DTYPE)


@triton.jit
def _decode_mxfp4(word: tl.tensor, scale: tl.tensor, PAIR: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """One multiplication copies a code twice: for its sign, and for the rest. Those fields read as code / 2**126."""
    LOW: tl.constexpr = PAIR % 2 * 4
    fields = (word >> PAIR // 2 * 8 & twice(15 << LOW)) * (0x1040 >> LOW) & twice(0x81C0)
    return times(fields, (scale.to(tl.int32) + 126 - _MX_HEADROOM) * twice(1 << 7), DTYPE)


@triton.jit
def _decode_bf12(words: tl.tuple, shift: tl.tensor, PAIR: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Two words hold eight low bytes. The third holds four high bytes, and in their unused bits four more, rotated."""
    high = words[2] << 4 | words[2] >> 28 & 15 if PAIR >= 2 else words[2]
    divided = zip_bytes(words[PAIR // 2], high & twice(0x8787), PAIR % 2)
    # Two steps, as bf16 does not hold every 2**shift. Scaling here keeps the sums in the range of plain weights'.
    first = shift.to(tl.int32) // 2
    half_way = times(divided, (first + 127) * twice(1 << 7), DTYPE)
    return times(half_way, (shift.to(tl.int32) - first + 127) * twice(1 << 7), DTYPE)


def _swap_bits(words: torch.Tensor, mask: int, distance: int) -> torch.Tensor:
    """Exchange the masked bits with those `distance` above them."""
    difference = (words >> distance ^ words) & mask
    return words ^ difference ^ difference << distance


def _unzip_nibbles(words: torch.Tensor) -> torch.Tensor:
    """Even nibbles to the low half of each word, and odd ones to the high half."""
    return _swap_bits(_swap_bits(words, 0x00F000F0, 4), 0xFF00, 8)


def _zip_nibbles(words: torch.Tensor) -> torch.Tensor:
    return _swap_bits(_swap_bits(words, 0xFF00, 8), 0x00F000F0, 4)


def _roll_exponents(words: torch.Tensor, step: int) -> torch.Tensor:
    """Move bits 4 to 6 of each byte `step` bytes round its word."""
    octets = words.unsqueeze(-1).view(torch.uint8)
    return (octets & 0x8F | octets.roll(step, -1) & 0x70).view(torch.int32).squeeze(-1)


class Format:
    """The defaults suit 8-bit formats."""

    bits: ClassVar[int] = 8
    planes: ClassVar[int] = 1  # words that a code is spread over
    values_dtype: ClassVar[torch.dtype]  # in the checkpoint
    decode: ClassVar[Any]
    groups: ClassVar[tuple[int | None, ...]] = (32, 64, 128, None)  # columns that may share a scale
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.bfloat16, torch.float16)  # of the activations
    takes_zero_points: ClassVar[bool] = False
    takes_smoothing: ClassVar[bool] = False
    gain: ClassVar[float] = 1.0  # what the finished products are still to be multiplied by
    largest_scale: ClassVar[int | None] = None

    def to_words(self, lines: torch.Tensor) -> torch.Tensor:
        """From the bytes of eight rows of a panel, along the last axis, to the words that `decode` reads."""
        return lines.view(torch.int32)

    def from_words(self, words: torch.Tensor) -> torch.Tensor:
        return words.view(torch.uint8)

    def given_scales(self, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        return torch.float32, torch.bfloat16, torch.float16

    def stored_scales(self, zero_points: bool) -> torch.dtype:
        return torch.float32

    def pack_scales(self, scales: torch.Tensor, zeros: torch.Tensor | None) -> torch.Tensor:
        return scales.to(self.stored_scales(False))

    def unpack_scales(self, stored: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
        return stored, None


class Fp8(Format):
    values_dtype, decode = torch.float8_e4m3fn, _decode_fp8


class Int8(Format):
    values_dtype, decode, takes_smoothing = torch.int8, _decode_int8, True


class _FourBit(Format):
    bits, values_dtype = 4, torch.uint8

    def to_words(self, lines: torch.Tensor) -> torch.Tensor:
        return _unzip_nibbles(lines.view(torch.int32))

    def from_words(self, words: torch.Tensor) -> torch.Tensor:
        return _zip_nibbles(words).view(torch.uint8)


class _ExponentScales(Format):
    """A scale is a byte that stands for a power of two."""

    dtypes = (torch.bfloat16,)

    def given_scales(self, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        return (torch.uint8,)

    def stored_scales(self, zero_points: bool) -> torch.dtype:
        return torch.uint8


class Int4(_FourBit):
    """A scale is stored as its bits. A zero point goes above them, so that one load brings both."""

    decode, groups, takes_zero_points = _decode_int4, (32, 64, 128), True

    def given_scales(self, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        return (dtype,)

    def stored_scales(self, zero_points: bool) -> torch.dtype:
        return torch.int32 if zero_points else torch.int16

    def pack_scales(self, scales: torch.Tensor, zeros: torch.Tensor | None) -> torch.Tensor:
        bits = scales.view(torch.int16)
        return bits if zeros is None else bits.int() & 0xFFFF | zeros.int() << 16

    def unpack_scales(self, stored: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
        return stored.short().view(dtype), (stored >> 16).byte() if stored.dtype == torch.int32 else None


class Mxfp4(_FourBit, _ExponentScales):
    decode, groups = _decode_mxfp4, (32,)
    gain, largest_scale = 2.0**_MX_HEADROOM.value, 128 + _MX_HEADROOM.value


class Bf12(_ExponentScales):
    """The codes of `twelve_bit`. Eight rows of a panel are their three planes, one after the other."""

    bits, planes, values_dtype, decode, groups, largest_scale = 12, 3, torch.uint8, _decode_bf12, (None,), LARGEST_SHIFT

    def to_words(self, lines: torch.Tensor) -> torch.Tensor:
        triples = lines.unflatten(-1, (-1, 3))
        low, high = (part.flatten(-2).contiguous().view(torch.int32) for part in triples.split(2, -1))
        high = _roll_exponents(_swap_bits(_zip_nibbles(high), 0x08080808, 4), -1)
        return torch.cat([low[..., 0::2], low[..., 1::2], high], -1)

    def from_words(self, words: torch.Tensor) -> torch.Tensor:
        *low, high = words.chunk(3, -1)
        high = _unzip_nibbles(_swap_bits(_roll_exponents(high, 1), 0x08080808, 4)).view(torch.uint8)
        pairs = torch.stack(low, -1).view(torch.uint8).view(*high.shape, 2)
        return torch.cat([pairs, high.unsqueeze(-1)], -1).flatten(-2)


FORMATS: dict[str, Format] = {"fp8": Fp8(), "int8": Int8(), "int4": Int4(), "mxfp4": Mxfp4(), "bf12": Bf12()}
