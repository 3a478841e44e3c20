"""How a quantized matrix and its scales lie in GPU memory, and how its words become an MMA operand.

The codes are stored as int32 words, [panels, rows, words]. Gate and up rows alternate in eights. Along the depth each
32 columns are in `swap_digits` order, so the eight that one thread gives the tensor core are neighbours; quantized
activations are written in the same order. Where a format has several planes, they too alternate every eight rows.
Scales are [groups along the depth, rows], with one for every eight rows where a block of rows shares it.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl

from ck_moe.constants import CompileTime
from ck_moe.formats import FORMATS
from ck_moe.layout import ROW_GROUP, depth_offset, join_halves, round_up, split_halves
from ck_moe.pairs import unpair
from ck_moe.primitives import below

WHOLE = 2**30  # as a block size: the whole axis
_OPERANDS = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def swap_columns(tile: tl.tensor) -> tl.tensor:
    """`swap_digits` along the columns."""
    return tile.reshape(tile.shape[0], tile.shape[1] // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(tile.shape)


@triton.jit
def decode_words(planes: tl.tuple, scales: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Each word's weights, in the stored order along further axes of two."""
    DTYPE: tl.constexpr = W.operand
    words = planes[0] if W.planes == 1 else planes
    if W.bits == 8:
        pairs = tl.join(W.decode(words, scales, 0, DTYPE), W.decode(words, scales, 1, DTYPE))
    else:
        even = tl.join(W.decode(words, scales, 0, DTYPE), W.decode(words, scales, 2, DTYPE))
        pairs = tl.join(even, tl.join(W.decode(words, scales, 1, DTYPE), W.decode(words, scales, 3, DTYPE)))
    low, high = unpair(pairs, DTYPE)
    return tl.join(low, high)


@triton.jit
def decode_tile(planes: tl.tuple, scales: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Each plane's words [rows, groups, n] and scales [rows, groups, 1] to the operand [rows, depth], in order."""
    weights = decode_words(planes, scales, W)
    return swap_columns(weights.reshape(weights.shape[0], weights.numel // weights.shape[0]))


@triton.jit
def packed_row(row: tl.tensor, half: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return (row // 8 * W.halves + half) * 8 + row % 8


@triton.jit
def row_offset(line: tl.tensor, W: tl.constexpr, EACH: tl.constexpr, PLANE: tl.constexpr) -> tl.tensor:
    """Where a stored row starts in the first panel, in elements that hold EACH columns."""
    return (line if W.planes == 1 else (line // 8 * W.planes + PLANE) * 8 + line % 8) * (W.panel // EACH)


@triton.jit
def scale_cells(scales: tl.tensor, expert: tl.tensor, line: tl.tensor, group: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return scales + (expert.to(tl.int64) * W.groups + group) * (W.stored_rows // W.scale_rows) + line // W.scale_rows


@triton.jit
def load_codes(
    matrix: tl.tensor, line: tl.tensor, k: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr, PLANE: tl.constexpr = 0
) -> tl.tensor:
    """[stored rows `line`, BLOCK_K columns from k on], in elements of the type that `matrix` points at."""
    EACH: tl.constexpr = matrix.dtype.element_ty.primitive_bitwidth // W.plane_bits
    across = tl.multiple_of(k // EACH, BLOCK_K // EACH) + tl.arange(0, BLOCK_K // EACH)
    offsets = row_offset(line, W, EACH, PLANE)[:, None] + depth_offset(across, W, EACH)[None, :]
    held = line < W.held_rows if W.feeds_strips else below(line, W.stored_rows, line.shape[0])
    inside = held[:, None] & below(across * EACH, W.padded_depth, BLOCK_K)[None, :]
    return tl.load(matrix + offsets, inside, 0.0, eviction_policy="evict_first")


@triton.jit
def load_scales(
    scales: tl.tensor, expert: tl.tensor, line: tl.tensor, k: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """[stored rows `line`, the groups that BLOCK_K columns from k on touch]."""
    group = k // W.group + tl.arange(0, max(1, BLOCK_K // W.group))[None, :]
    inside = (line[:, None] < W.stored_rows) & (group < W.groups)
    return tl.load(scale_cells(scales, expert, line[:, None], group, W), inside, 0)


@dataclass(frozen=True)
class PackedLayout(CompileTime):
    """`block_rows` rows and `group` columns share a scale. `rows` counts outputs, as in MatrixLayout."""

    rows: int
    depth: int
    gated: bool
    encoding: str
    block_rows: int
    group: int
    dtype: torch.dtype
    zero_points: bool
    feeds_strips: bool = False  # an up matrix whose down is a StripLayout
    bits: int = field(init=False)
    planes: int = field(init=False)
    plane_bits: int = field(init=False)  # of a weight, in each plane
    halves: int = field(init=False)
    padded_rows: int = field(init=False)
    stored_rows: int = field(init=False)
    held_rows: int = field(init=False)  # the stored rows that have codes; the others read as zeros
    padded_depth: int = field(init=False)
    panel: int = field(init=False)  # in 8-bit formats, also the columns that share an activation's scale
    panels: int = field(init=False)
    panel_words: int = field(init=False)
    groups: int = field(init=False)
    scale_rows: int = field(init=False)  # stored rows for each stored scale

    packed: ClassVar[bool] = True
    in_strips: ClassVar[bool] = False

    def __post_init__(self) -> None:
        bits, planes, halves = FORMATS[self.encoding].bits, FORMATS[self.encoding].planes, 1 + self.gated
        rows, depth = round_up(self.rows, ROW_GROUP), round_up(self.depth, 32)
        panel = min(128, self.group, depth & -depth) if bits == 8 else 32
        vars(self).update(bits=bits, planes=planes, plane_bits=bits // planes)
        vars(self).update(halves=halves, padded_rows=rows, stored_rows=halves * rows, padded_depth=depth)
        vars(self).update(held_rows=halves * (round_up(self.rows, 8) if self.feeds_strips else rows))
        vars(self).update(panel=panel, panels=depth // panel, panel_words=panel * bits // 32)
        vars(self).update(groups=triton.cdiv(depth, self.group), scale_rows=min(8, self.block_rows))

    @property
    def decode(self) -> Any:
        return FORMATS[self.encoding].decode

    @property
    def gain(self) -> float:
        return FORMATS[self.encoding].gain(self.dtype)

    @property
    def operand(self) -> tl.dtype:
        return _OPERANDS[self.dtype]

    @property
    def cache_key(self) -> str:
        return f"{self!r}{self.gain}{self.decode.cache_key}"

    @property
    def values_dtype(self) -> torch.dtype:
        return FORMATS[self.encoding].values_dtype

    @property
    def scales_dtype(self) -> torch.dtype:
        return FORMATS[self.encoding].stored_scales(self.zero_points)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.panels, self.held_rows, self.panel_words

    @property
    def scales_shape(self) -> tuple[int, int]:
        return self.groups, self.stored_rows // self.scale_rows

    @property
    def row_blocks(self) -> int:
        """In each half."""
        return triton.cdiv(self.rows, self.block_rows)

    def shuffle(self, values: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
        """[..., halves * rows, bytes], gate rows first unless `interleaved` -> int32 [..., *shape]."""
        halves, eights = self._padded(values, self.padded_depth, interleaved), self.held_rows // self.halves // 8
        pairs = halves.view(-1, self.halves, eights, 8, self.panels, self.panel // 32, 4, 4, self.bits // 4)
        lines = pairs.permute(0, 4, 2, 1, 3, 5, 7, 6, 8).contiguous().view(-1, 32 * self.panel_words)
        return FORMATS[self.encoding].to_words(lines).view(*values.shape[:-2], *self.shape)

    def unshuffle(self, shuffled: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
        lines = FORMATS[self.encoding].from_words(shuffled.reshape(-1, 8 * self.panel_words))
        sizes = self.panels, self.held_rows // self.halves // 8, self.halves, 8, self.panel // 32, 4, 4, self.bits // 4
        return self._unpadded(lines.reshape(-1, *sizes).permute(0, 3, 2, 4, 1, 5, 7, 6, 8), shuffled, interleaved)

    def _padded(self, values: torch.Tensor, depth: int, interleaved: bool) -> torch.Tensor:
        """Bytes [..., halves, held rows of a half, `depth` codes]."""
        plain = values.view(torch.uint8)
        halves = plain.new_zeros(*plain.shape[:-2], self.halves, self.held_rows // self.halves, depth * self.bits // 8)
        halves[..., : self.rows, : plain.shape[-1]] = split_halves(plain, self.halves, interleaved)
        return halves

    def _unpadded(self, padded: torch.Tensor, shuffled: torch.Tensor, interleaved: bool) -> torch.Tensor:
        halves = padded.reshape(*shuffled.shape[:-3], self.halves, self.held_rows // self.halves, -1)
        return join_halves(halves[..., : self.rows, : self.depth * self.bits // 8], interleaved).view(self.values_dtype)

    def shuffle_scales(
        self, scales: torch.Tensor, zeros: torch.Tensor | None = None, interleaved: bool = False
    ) -> torch.Tensor:
        """[..., halves * row_blocks, groups] -> [..., *scales_shape]."""
        packed = FORMATS[self.encoding].pack_scales(scales, zeros)
        blocks = split_halves(packed, self.halves, interleaved and self.block_rows == 1)
        halves = packed.new_zeros(*packed.shape[:-2], self.halves, self.padded_rows // self.scale_rows, self.groups)
        block = torch.arange(0, self.rows, self.scale_rows, device=packed.device) // self.block_rows
        halves[..., : len(block), :] = blocks[..., block, :]
        eights = halves.view(-1, self.halves, self.padded_rows // 8, 8 // self.scale_rows, self.groups)
        return eights.permute(0, 4, 2, 1, 3).contiguous().view(*packed.shape[:-2], *self.scales_shape)

    def unshuffle_scales(
        self, stored: torch.Tensor, interleaved: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        eights = stored.reshape(-1, self.groups, self.padded_rows // 8, self.halves, 8 // self.scale_rows)
        halves = eights.permute(0, 3, 2, 4, 1).reshape(*stored.shape[:-2], self.halves, -1, self.groups)
        first = torch.arange(self.row_blocks, device=stored.device) * self.block_rows // self.scale_rows
        packed = join_halves(halves[..., first, :], interleaved and self.block_rows == 1)
        return FORMATS[self.encoding].unpack_scales(packed, self.dtype)
