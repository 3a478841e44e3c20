"""The quantized weight formats. Each says how its scales are stored, and how two codes become two 16-bit floats.

A word holds pairs of codes: 8-bit ones in neighbouring bytes, 4-bit ones at the same place in each half of the word.
12-bit codes take a word from each of three planes. 8-bit weights decode exactly, and their scales multiply the
products. The others take their scale as they decode.

With 4 bits a multiprocessor decodes little faster than memory delivers, so each instruction counts.
"""

import functools
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl

from ck_moe.pairs import (
    extend_bytes,
    minus,
    offset_integers,
    power_of_two,
    rotate_left,
    times,
    times_plus,
    twice,
    zip_bytes,
)
from ck_moe.twelve_bit import LARGEST_SHIFT

# In bf16, 4-bit codes are read as tiny floats, and decode to weights this many powers of two too small. One bf16 can
# then hold both a scale and the rest of the correction.
_HEADROOM = tl.constexpr(32)
# Where the bits of each pair's first e2m1 code lie in a word, lowest first. The second's are 16 further round it.
_MX_PLACES = ((6, 7, 8, 15), (0, 1, 2, 9), (10, 11, 12, 19), (4, 5, 14, 13))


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
    """(code - zero) * scale, rounded once."""
    factor = scale.to(tl.uint16).to(tl.int32) * 0x10001
    if scale.dtype == tl.int32:
        zero = offset_integers((scale >> 16) * 0x10001, 31, DTYPE)
    else:
        zero = twice(power_of_two(DTYPE.fp_mantissa_width, DTYPE) + 8)
    if tl.float16 == DTYPE:
        weights = times(minus(offset_integers(word >> 4 * PAIR, 15, DTYPE), zero, DTYPE), factor, DTYPE)
    else:
        # A low byte reads as its value / 2**133, so one shift serves two pairs.
        codes = word >> PAIR // 2 * 8 & twice(15 << PAIR % 2 * 4)
        UNIT: tl.constexpr = twice(power_of_two(133 - PAIR % 2 * 4 - _HEADROOM, DTYPE))
        if scale.dtype == tl.int32:
            minus_zero = minus(twice(power_of_two(DTYPE.fp_mantissa_width, DTYPE)), zero, DTYPE)
            offset = times(minus_zero, twice(power_of_two(-_HEADROOM, DTYPE)), DTYPE)
            weights = times(times_plus(codes, UNIT, offset, DTYPE), factor, DTYPE)
        else:  # eight times the scale is exact
            offset = times(factor, twice(0x8000 | power_of_two(3 - _HEADROOM, DTYPE)), DTYPE)
            weights = times_plus(codes, times(factor, UNIT, DTYPE), offset, DTYPE)
    return weights


@triton.jit
def _decode_mxfp4(word: tl.tensor, scale: tl.tensor, PAIR: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Bring a pair's bits from `_MX_PLACES` to those of the first, where they read as code / 2**126."""
    if PAIR == 3:
        fields = word << 2 & twice(0x80C0) | word >> 6 & twice(0x0100)
    else:
        fields = (word if PAIR == 0 else word << 6 if PAIR == 1 else rotate_left(word, 28)) & twice(0x81C0)
    return times(fields, (scale.to(tl.int32) + 126 - _HEADROOM) * twice(1 << 7), DTYPE)


@triton.jit
def _decode_bf12(words: tl.tuple, shift: tl.tensor, PAIR: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Two words hold eight low bytes. The third holds four high bytes, and in their unused bits four more, rotated."""
    high = rotate_left(words[2], 4) if PAIR >= 2 else words[2]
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


@functools.cache
def _byte_tables(places: tuple[int, ...]) -> list[list[int]]:
    """For each of a word's bytes and each of its values, its bits in their new places."""
    return [
        [sum(1 << places[8 * byte + bit] for bit in range(8) if value >> bit & 1) for value in range(256)]
        for byte in range(4)
    ]


def _move_bits(words: torch.Tensor, places: tuple[int, ...]) -> torch.Tensor:
    """Bit i of each word goes to places[i]."""
    tables = torch.tensor(_byte_tables(places), device=words.device).int()
    return functools.reduce(torch.bitwise_or, (table[words >> 8 * byte & 255] for byte, table in enumerate(tables)))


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
    largest_scale: ClassVar[int | None] = None

    def gain(self, dtype: torch.dtype) -> float:
        """What the finished products are still to be multiplied by."""
        return 1.0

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

    def gain(self, dtype: torch.dtype) -> float:
        return 2.0**_HEADROOM.value if dtype == torch.bfloat16 else 1.0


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
    largest_scale = 2 ** (_HEADROOM.value - 6)

    def to_words(self, lines: torch.Tensor) -> torch.Tensor:
        return _unzip_nibbles(lines.view(torch.int32))

    def from_words(self, words: torch.Tensor) -> torch.Tensor:
        return _zip_nibbles(words).view(torch.uint8)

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
    decode, groups, largest_scale = _decode_mxfp4, (32,), 128 + _HEADROOM.value
    _places = tuple((place + half) % 32 for pair in _MX_PLACES for half in (0, 16) for place in pair)

    def to_words(self, lines: torch.Tensor) -> torch.Tensor:
        return _move_bits(lines.view(torch.int32), self._places)

    def from_words(self, words: torch.Tensor) -> torch.Tensor:
        return _move_bits(words, tuple(map(self._places.index, range(32)))).view(torch.uint8)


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
