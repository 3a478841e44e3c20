"""The layout of a converted tensor, both ways, on any device. docs/format.md is the specification.

A stored tensor is [..., panels, width]. Its leading axes pass through, so experts can be picked out first.
"""

import torch
from torch.nn.functional import pad

from ck_moe import twelve_bit
from ck_moe.twelve_bit import Planes
from ck_moe_weights.marker import PANEL_ROWS, Matrix

_ALL = slice(None)


def restore(matrix: Matrix, stored: torch.Tensor, rows: slice = _ALL, columns: slice = _ALL) -> torch.Tensor:
    """`plain[..., rows, columns]` in the source's orientation, from only the tiles that hold it. May be strided.

    gpt-oss's last two axes come as one. Packed weights come as the bf16 that the kernels compute with.
    """
    if matrix.packed:
        return (
            _joined(matrix, stored, columns, rows).mT if matrix.transposed else _joined(matrix, stored, rows, columns)
        )
    panels, rows = _cover(rows, matrix.size[0], PANEL_ROWS)
    tiles, columns = _cover(columns, matrix.size[1], matrix.tile_columns)
    block = _tiles_of(matrix, stored)[..., panels, :, tiles, :]
    return block.flatten(-2).flatten(-3, -2)[..., rows, columns]


def restore_whole(matrix: Matrix, stored: torch.Tensor) -> torch.Tensor:
    """The contiguous plain tensor, in the source's shape."""
    plain = restore(matrix, stored).contiguous()
    return plain.unflatten(-1, matrix.shape[-2:]) if matrix.blocks else plain


def restore_planes(matrix: Matrix, stored: torch.Tensor, outputs: slice = _ALL, inputs: slice = _ALL) -> Planes:
    """A block of a packed matrix, always [..., outputs, inputs], with the shifts of the whole rows."""
    panels, outputs = _cover(outputs, matrix.out_in[0], PANEL_ROWS)
    pairs, inside = _cover(inputs, matrix.out_in[1], 2)
    if inside.start % 2 or inside.stop % 2:
        raise ValueError(f"12-bit weights can be cut at even columns only, not at {inputs.start}:{inputs.stop}")
    low, high, shifts = planes_of(stored[..., panels, :])
    block = low[..., 2 * pairs.start : 2 * pairs.stop], high[..., pairs], shifts
    return Planes(*(plane.flatten(-3, -2)[..., outputs, :] for plane in block))


def store(matrix: Matrix, plain: torch.Tensor) -> torch.Tensor:
    """The inverse of `restore_whole`."""
    plain = plain.flatten(-2) if matrix.blocks else plain
    rows = whole_panels(plain.mT if matrix.packed and matrix.transposed else plain)
    stored = plain.new_empty(*rows.shape[:-2], matrix.stored_shape[-1], dtype=torch.uint8 if matrix.packed else None)
    if matrix.packed:
        for target, plane in zip(planes_of(stored), twelve_bit.split(rows), strict=True):
            target.copy_(plane)
    else:
        fill_tiles(matrix, rows, stored)
    return stored


def whole_panels(plain: torch.Tensor) -> torch.Tensor:
    """[..., panels, 16 rows, columns], with rows of zeros to fill the last."""
    if missing := -plain.shape[-2] % PANEL_ROWS:
        plain = pad(plain, (0, 0, 0, missing))
    return plain.unflatten(-2, (-1, PANEL_ROWS))


def fill_tiles(matrix: Matrix, rows: torch.Tensor, stored: torch.Tensor) -> None:
    """Shuffle `whole_panels` into an unpacked tensor."""
    _tiles_of(matrix, stored).copy_(rows.unflatten(-1, (-1, matrix.tile_columns)))
    if matrix.blocks:
        stored[..., PANEL_ROWS * matrix.size[1] :] = 0


def _tiles_of(matrix: Matrix, stored: torch.Tensor) -> torch.Tensor:
    """A view of unpacked panels in plain order: [..., panels, 16 rows, tiles, a tile's columns]."""
    tiles = stored[..., : PANEL_ROWS * matrix.size[1]].unflatten(-1, (-1, PANEL_ROWS, matrix.tile_columns))
    return tiles.transpose(-3, -2)


def planes_of(stored: torch.Tensor) -> Planes:
    """Views of packed panels, each [..., panels, 16 rows, bytes of a row]."""
    pairs = stored.shape[-1] // PANEL_ROWS // 3
    widths = [2 * pairs, pairs, 1]
    parts = stored.split([PANEL_ROWS * width for width in widths], -1)
    return Planes(*(part.unflatten(-1, (PANEL_ROWS, width)) for part, width in zip(parts, widths, strict=True)))


def _joined(matrix: Matrix, stored: torch.Tensor, outputs: slice, inputs: slice) -> torch.Tensor:
    pairs, inside = _cover(inputs, matrix.out_in[1], 2)
    return twelve_bit.join(restore_planes(matrix, stored, outputs, slice(2 * pairs.start, 2 * pairs.stop)))[..., inside]


def _cover(wanted: slice, size: int, step: int) -> tuple[slice, slice]:
    """The whole steps that hold a range, and where it lies in them."""
    start, stop, stride = wanted.indices(size)
    if stride != 1:
        raise ValueError(f"a block of a converted matrix has no gaps, unlike {wanted}")
    first, stop = start // step, max(start, stop)
    return slice(first, -(-stop // step)), slice(start - first * step, stop - first * step)
