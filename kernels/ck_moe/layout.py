"""How an expert's matrix lies in GPU memory: the shuffle, its inverse, and the device functions that read it.

A matrix [rows, depth] is cut along its depth into panels, and stored [panels, rows, panel], so that any block of
rows of one panel is contiguous. Rows go in groups of 32, gate and up groups alternating. Inside a group, row
8c + 2j + e lies at 8j + 2c + e: the eight accumulator columns of one wgmma thread are then eight neighbouring
outputs, which it can store as 16 bytes.

This is the layout of weights with no scales; `packed.py` has that of quantized ones.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl

from ck_moe.constants import CompileTime
from ck_moe.primitives import below, prefetch

ROW_GROUP = 32
PANEL = 64
DEPTH_STEP = 16


@triton.jit
def swap_digits(row: tl.tensor) -> tl.tensor:
    """The shuffle inside a group of rows, which is its own inverse."""
    return (row & ~30) + (row & 6) * 4 + (row >> 2 & 6)


@triton.jit
def stored_row(row: tl.tensor, half: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return (row // 32 * W.halves + half) * 32 + swap_digits(row % 32)


@triton.jit
def depth_offset(k: tl.tensor, W: tl.constexpr, EACH: tl.constexpr = 1) -> tl.tensor:
    """From the start of a row, in any layout of panels. Both count elements that hold EACH columns."""
    PANEL: tl.constexpr = W.panel // EACH
    return k if W.panels == 1 else k // PANEL * (W.held_rows * W.planes * PANEL) + k % PANEL


@triton.jit
def _load_tile(
    matrix: tl.tensor, rows: tl.tensor, half: tl.tensor, k: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """The MMA operand [rows, BLOCK_K] from depth k on, zero past the edges. `half` is 1 for up rows."""
    across = tl.arange(0, BLOCK_K)
    offsets = stored_row(rows, half, W)[:, None] * W.panel + depth_offset(across, W)[None, :]
    tile = tl.multiple_of(matrix + depth_offset(k, W) + offsets, (1, 16))  # or the load is not vectorised
    inside = below(rows, W.rows, rows.shape[0])[:, None] & below(k + across, W.padded_depth, BLOCK_K)[None, :]
    return tl.load(tile, inside, 0.0, eviction_policy="evict_first")


@triton.jit
def expert_matrix(weights: tl.tensor, expert: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return weights + expert.to(tl.int64) * (W.panels * W.held_rows * W.panel_words)


@triton.jit
def prefetch_rows(
    matrix: tl.tensor, row: tl.tensor, wanted: tl.tensor, W: tl.constexpr, ROWS: tl.constexpr, WEIGHTS: tl.constexpr
) -> None:
    """If `wanted`, bring into L2 the first panels of ROWS stored rows: as many as fit in a budget of WEIGHTS."""
    ROW_BYTES: tl.constexpr = W.panel_words * matrix.dtype.element_ty.primitive_bitwidth // 8
    size = tl.where(wanted, tl.minimum(ROWS, W.held_rows - row) * ROW_BYTES, 0)
    for panel in tl.static_range(min(W.panels, WEIGHTS // (ROWS * W.panel))):
        prefetch(matrix + (panel * W.held_rows + row) * W.panel_words, size)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def split_halves(plain: torch.Tensor, halves: int, interleaved: bool) -> torch.Tensor:
    """A view [..., halves, rows, columns] of [..., halves * rows, columns]."""
    return plain.unflatten(-2, (-1, halves)).transpose(-3, -2) if interleaved else plain.unflatten(-2, (halves, -1))


def join_halves(halves: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """A contiguous copy, with `split_halves` undone."""
    ordered = halves.transpose(-3, -2) if interleaved else halves
    return ordered.clone(memory_format=torch.contiguous_format).flatten(-3, -2)


@dataclass(frozen=True)
class MatrixLayout(CompileTime):
    """Weights stored in their own dtype. `rows` counts outputs, so a gated matrix has twice as many."""

    rows: int
    depth: int
    gated: bool = False
    halves: int = field(init=False)
    padded_rows: int = field(init=False)
    stored_rows: int = field(init=False)
    held_rows: int = field(init=False)  # here, all the stored rows
    padded_depth: int = field(init=False)
    panel: int = field(init=False)
    panels: int = field(init=False)
    panel_words: int = field(init=False)  # stored elements in one row of one panel

    packed: ClassVar[bool] = False
    feeds_strips: ClassVar[bool] = False
    in_strips: ClassVar[bool] = False
    planes: ClassVar[int] = 1
    gain: ClassVar[float] = 1.0
    load_tile: ClassVar[Any] = _load_tile
    decodes: ClassVar[bool] = False  # whether `load_tile` computes its result in registers

    def __post_init__(self) -> None:
        halves, rows, depth = 1 + self.gated, round_up(self.rows, ROW_GROUP), round_up(self.depth, DEPTH_STEP)
        panel = self._panel_width(depth)
        vars(self).update(halves=halves, padded_rows=rows, stored_rows=halves * rows, padded_depth=depth)
        vars(self).update(panel=panel, panels=depth // panel, panel_words=self._words(panel), held_rows=halves * rows)

    def _panel_width(self, depth: int) -> int:
        return depth if depth % PANEL else PANEL  # one wide panel wastes no memory on an odd depth

    def _words(self, weights: int) -> int:
        return weights

    @property
    def cache_key(self) -> str:
        """Triton cannot see `load_tile` through this object, and would miss a change to its source."""
        return f"{self!r}{self.decodes}{self.load_tile.cache_key}"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.panels, self.stored_rows, self.panel_words

    def shuffle(self, plain: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
        """[..., halves * rows, depth], gate rows first unless `interleaved` -> [..., *shape]."""
        halves = plain.new_zeros(*plain.shape[:-2], self.halves, self.padded_rows, self.padded_depth)
        halves[..., : self.rows, : self.depth] = split_halves(plain, self.halves, interleaved)
        stored = plain.new_empty(*plain.shape[:-2], self.panels, self.stored_rows, self.panel)
        digits = self._in_plain_order(stored)
        digits.copy_(halves.view(digits.shape))
        return stored

    def unshuffle(self, shuffled: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
        digits = self._in_plain_order(shuffled.contiguous())
        halves = digits.reshape(*shuffled.shape[:-3], self.halves, self.padded_rows, -1)
        return join_halves(halves[..., : self.rows, : self.depth], interleaved)

    def _in_plain_order(self, stored: torch.Tensor) -> torch.Tensor:
        """A view [matrices, halves, four digits of the row, two of the column]."""
        digits = stored.view(-1, self.panels, self.padded_rows // ROW_GROUP, self.halves, 4, 4, 2, self.panel)
        return digits.permute(0, 3, 2, 5, 4, 6, 1, 7)
