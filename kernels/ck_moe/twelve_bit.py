"""bf16 weights in 12 bits, in plain order. Converted checkpoints store these codes, so their meaning is fixed.

Each row is divided by 2**shift, which brings its largest exponent field down to 15 and so clears the top four exponent
bits of every weight. What is left is the code: a sign, four exponent bits and seven mantissa bits. A weight more than
2**14 below its row's largest becomes subnormal, and is rounded to at worst 2**-22 of that largest.
"""

from typing import NamedTuple

import torch

_TOP_EXPONENT = 15
LARGEST_SHIFT = 254 - _TOP_EXPONENT


class Planes(NamedTuple):
    """All uint8."""

    low: torch.Tensor  # [..., rows, depth]: the low eight bits of each code
    high: torch.Tensor  # [..., rows, depth / 2]: the high four, with the even column in the low nibble
    shifts: torch.Tensor  # [..., rows, 1]


def row_shifts(weights: torch.Tensor) -> torch.Tensor:
    """[..., rows, 1]. Raises ValueError unless the weights are finite bf16."""
    if weights.dtype != torch.bfloat16:
        raise ValueError(f"only bfloat16 weights can be held in 12 bits, not {weights.dtype}")
    largest = (weights.view(torch.int16) & 0x7FFF).amax(-1, keepdim=True) >> 7
    if not weights.is_meta and bool((largest == 255).any()):
        raise ValueError("weights with a NaN or an infinity cannot be held in 12 bits")
    return (largest - _TOP_EXPONENT).clamp_(min=0).to(torch.uint8)


def split(weights: torch.Tensor, shifts: torch.Tensor | None = None) -> Planes:
    """Pack [..., rows, depth]. For a part of each row, bring the `row_shifts` of the whole."""
    if weights.shape[-1] % 2:
        raise ValueError(f"12-bit weights need rows of even length, not {weights.shape[-1]}")
    shifts = row_shifts(weights) if shifts is None else shifts
    larger, smaller = _halves(shifts)
    # The smaller step comes first, so that whatever it rounds ends as zero either way.
    scaled = (weights * _power_of_two(-smaller)).mul_(_power_of_two(-larger))
    return planes_of(scaled.contiguous().view(torch.int16), shifts)


def join(planes: Planes) -> torch.Tensor:
    """The bf16 weights that the kernels compute with."""
    larger, smaller = _halves(planes.shifts)
    return bits_of(planes).view(torch.bfloat16).mul_(_power_of_two(larger)).mul_(_power_of_two(smaller))


def planes_of(bits: torch.Tensor, shifts: torch.Tensor) -> Planes:
    """From the int16 bits of weights that are already divided."""
    pairs = bits.view(torch.int32)
    nibbles = pairs >> 8 & 0x70007 | pairs >> 12 & 0x80008
    return Planes(bits.to(torch.uint8), (nibbles | nibbles >> 12).to(torch.uint8), shifts)


def bits_of(planes: Planes) -> torch.Tensor:
    """The inverse of `planes_of`."""
    nibbles = planes.high.to(torch.int32, memory_format=torch.contiguous_format) * 0x1001
    return ((nibbles & 0x70007) << 8 | (nibbles & 0x80008) << 12).view(torch.int16) | planes.low


def interleave(planes: Planes) -> torch.Tensor:
    """The `values` of a `Quantized`, [..., rows, depth / 2 * 3]: each two low bytes, then their high byte."""
    return torch.cat([planes.low.unflatten(-1, (-1, 2)), planes.high.unsqueeze(-1)], -1).flatten(-2)


def deinterleave(values: torch.Tensor, shifts: torch.Tensor) -> Planes:
    triples = values.unflatten(-1, (-1, 3))
    return Planes(triples[..., :2].flatten(-2), triples[..., 2], shifts)


def _halves(shifts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two steps, as bf16 does not hold every 2**shift."""
    larger = shifts.to(torch.int16).clamp_(max=126)
    return larger, shifts - larger


def _power_of_two(exponents: torch.Tensor) -> torch.Tensor:
    return (exponents + 127 << 7).view(torch.bfloat16)
