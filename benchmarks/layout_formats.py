"""Weight formats and panel widths for `layout.py`. The packed ones are bare tiles, with no scales: enough to time."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl

from ck_moe.layout import MatrixLayout, stored_row

GROUP = 64  # weights along the depth that are packed together, as planes of 16 words


@dataclass(frozen=True)
class Plain(MatrixLayout):
    widest_panel: int = 64
    bits: ClassVar[int] = 16

    def _panel_width(self, depth: int) -> int:
        return min(depth, self.widest_panel)

    def _words(self, weights: int) -> int:
        return weights * self.bits // 16

    @staticmethod
    def representable(weights: torch.Tensor) -> torch.Tensor:
        return weights


@triton.jit
def _load_plane(
    matrix: tl.tensor,
    rows: tl.tensor,
    half: tl.tensor,
    k: tl.tensor,
    W: tl.constexpr,
    BLOCK_K: tl.constexpr,
    plane: int,
) -> tl.tensor:
    word = tl.arange(0, BLOCK_K // 4)
    depth = k + word // 16 * 64
    across = depth // W.panel * (W.stored_rows * W.panel_words) + depth % W.panel * W.bits // 16 + word % 16
    words = matrix + (stored_row(rows, half, W) * W.panel_words)[:, None] + across[None, :] + plane * 16
    return tl.load(tl.max_contiguous(tl.multiple_of(words, (1, 32)), (1, 16)))


@triton.jit
def _interleave(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    quarters = tl.join(tl.join(a, c), tl.join(b, d)).reshape(a.shape[0], a.shape[1] // 16, 16, 4)
    return quarters.permute(0, 1, 3, 2).reshape(a.shape[0], 4 * a.shape[1])


@triton.jit
def _low_bits(word: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, 0x87FF87FF, 0x38003800, 0xEA;", "=r,r", [word], word.dtype, True, 2
    )


@triton.jit
def _load_twelve(
    matrix: tl.tensor, rows: tl.tensor, half: tl.tensor, k: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    a = _load_plane(matrix, rows, half, k, W, BLOCK_K, 0)
    b = _load_plane(matrix, rows, half, k, W, BLOCK_K, 1)
    c = _load_plane(matrix, rows, half, k, W, BLOCK_K, 2)
    d = tl.inline_asm_elementwise(
        """{.reg .b32 part, sum;
        shl.b32 part, $1, 1;  lop3.b32 sum, part, 0x80008000, 0x38003800, 0xEA;
        shr.b32 part, $1, 3;  lop3.b32 sum, part, 0x07000700, sum, 0xEA;
        shr.b32 part, $2, 7;  lop3.b32 sum, part, 0x00F000F0, sum, 0xEA;
        shr.b32 part, $3, 11; lop3.b32 $0, part, 0x000F000F, sum, 0xEA;}""",
        "=r,r,r,r",
        [a, b, c],
        a.dtype,
        True,
        2,
    )
    return _interleave(_low_bits(a), _low_bits(b), _low_bits(c), d)


@triton.jit
def _nibble(word: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """128 + nibble is a bf16 with the nibble as its low bits; one fma makes it (nibble - 8) / 256."""
    return tl.inline_asm_elementwise(
        """{.reg .b32 n, scale, shift; mov.b32 scale, 0x3B803B80; mov.b32 shift, 0xBF08BF08;
        shr.b32 n, $1, $2; lop3.b32 n, n, 0x000F000F, 0x43004300, 0xEA; fma.rn.bf16x2 $0, n, scale, shift;}""",
        "=r,r,r,r",
        [word, tl.full(word.shape, SHIFT, tl.int32)],
        word.dtype,
        True,
        2,
    )


@triton.jit
def _load_four(
    matrix: tl.tensor, rows: tl.tensor, half: tl.tensor, k: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    word = _load_plane(matrix, rows, half, k, W, BLOCK_K, 0)
    return _interleave(_nibble(word, 0), _nibble(word, 4), _nibble(word, 8), _nibble(word, 12))


def _quarters(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return values.int().unflatten(-1, (-1, 4, GROUP // 4)).unbind(-2)


class TwelveBit(Plain):
    """bf16 with its top four exponent bits fixed: magnitudes from 2**-15 to 2."""

    bits, decodes = 12, True
    load_tile: ClassVar[Any] = _load_twelve

    @staticmethod
    def representable(weights: torch.Tensor) -> torch.Tensor:
        return weights.abs().clamp(2**-15, 1).copysign(weights)

    def shuffle(self, plain: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
        *kept, hidden = _quarters(super().shuffle(plain, interleaved).view(torch.int16))
        pieces = hidden >> 12 & 8 | hidden >> 8 & 7, hidden >> 4 & 15, hidden & 15
        planes = [word & 0x87FF | piece << 11 for word, piece in zip(kept, pieces, strict=True)]
        return torch.stack(planes, -2).flatten(-3).short().view(plain.dtype)


class FourBit(Plain):
    bits, decodes = 4, True
    load_tile: ClassVar[Any] = _load_four

    @staticmethod
    def representable(weights: torch.Tensor) -> torch.Tensor:
        return (weights * 256).round().clamp(-8, 7) / 256

    def shuffle(self, plain: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
        nibbles = _quarters(super().shuffle(plain, interleaved) * 256 + 8)
        words = functools.reduce(torch.bitwise_or, (nibble << 4 * i for i, nibble in enumerate(nibbles)))
        return words.flatten(-2).short().view(plain.dtype)


FORMATS = {"bf16": Plain, "12-bit": TwelveBit, "int4": FourBit}
