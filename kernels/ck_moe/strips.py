"""The layout of a 12-bit down matrix whose depth is no whole number of panels, as tensor parallelism often leaves it.

Padding to panels would cost up to a fifth more memory. So a strip of eight rows lies in one piece, as
[planes, depth / 8, 8 rows], and may end at any word. For that a word must hold eight neighbouring columns, which the
tensor core takes in `swap_digits` order; the up GEMM writes its outputs in that order.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
import triton
import triton.language as tl

from ck_moe.formats import FORMATS
from ck_moe.layout import round_up
from ck_moe.packed import PackedLayout
from ck_moe.primitives import below


@triton.jit
def strip_offset(row: tl.tensor, W: tl.constexpr, PLANE: tl.constexpr) -> tl.tensor:
    """Of a row's first word. The word that starts at a column lies that many further on."""
    return (row // 8 * W.planes + PLANE) * W.panel + row % 8


@triton.jit
def load_strips(
    matrix: tl.tensor, row: tl.tensor, k: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr, PLANE: tl.constexpr
) -> tl.tensor:
    """As `load_codes`."""
    column = k + 8 * tl.arange(0, BLOCK_K // 8)[None, :]
    offsets = strip_offset(row, W, PLANE)[:, None] + column
    inside = below(row, W.held_rows, row.shape[0])[:, None] & (column < W.panel)
    return tl.load(matrix + offsets, inside, 0, eviction_policy="evict_first")


@dataclass(frozen=True)
class StripLayout(PackedLayout):
    """One panel holds the whole depth. `padded_depth` stays the width of the activations."""

    in_strips: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        panel = round_up(self.depth, 8)
        vars(self).update(panel=panel, panels=1, panel_words=panel * self.bits // 32)

    def shuffle(self, values: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
        eights = self._padded(values, self.panel, interleaved).view(-1, 8, self.panel // 8, self.bits)
        words = FORMATS[self.encoding].to_words(eights.transpose(1, 2).flatten(1))
        return words.view(*values.shape[:-2], *self.shape)

    def unshuffle(self, shuffled: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
        strips = FORMATS[self.encoding].from_words(shuffled.reshape(-1, 8 * self.panel_words))
        eights = strips.view(-1, self.panel // 8, 8, self.bits).transpose(1, 2)
        return self._unpadded(eights, shuffled, interleaved)
