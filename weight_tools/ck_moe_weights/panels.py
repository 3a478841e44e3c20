"""The layout of a converted tensor, both ways, on any device. docs/format.md is the specification.

A stored tensor is [..., panels, width]. Its leading axes pass through, so experts can be picked out first.
"""

import torch
from torch.nn.functional import pad
from torch.types import Device

from ck_moe import twelve_bit
from ck_moe.twelve_bit import Planes
from ck_moe_weights.marker import PANEL_ROWS, Matrix

_ALL = slice(None)
_LARGEST_PINNED = 256 << 20  # torch never gives pinned memory back


def restore(
    matrix: Matrix, stored: torch.Tensor, rows: slice = _ALL, columns: slice = _ALL, device: Device = None
) -> torch.Tensor:
    """`plain[..., rows, columns]` in the source's orientation, from only the tiles that hold it. May be strided.

    gpt-oss's last two axes come as one. Packed weights come as the bf16 that the kernels compute with.
    """
    if matrix.packed:
        outputs, inputs = (columns, rows) if matrix.transposed else (rows, columns)
        pairs, inside = _cover(inputs, matrix.out_in[1], 2)
        planes = restore_planes(matrix, stored, outputs, slice(2 * pairs.start, 2 * pairs.stop), device)
        joined = twelve_bit.join(planes)[..., inside]
        return joined.mT if matrix.transposed else joined
    tiles, rows, columns = covering_tiles(matrix, stored, rows, columns, device)
    return tiles.flatten(-2).flatten(-3, -2)[..., rows, columns]


def restore_whole(matrix: Matrix, stored: torch.Tensor) -> torch.Tensor:
    """The contiguous plain tensor, in the source's shape."""
    plain = restore(matrix, stored).contiguous()
    return plain.unflatten(-1, matrix.shape[-2:]) if matrix.blocks else plain


def covering_tiles(
    matrix: Matrix, stored: torch.Tensor, rows: slice = _ALL, columns: slice = _ALL, device: Device = None
) -> tuple[torch.Tensor, slice, slice]:
    """The unpacked tiles that hold a block, and where it lies in them.

    They move to `device` in stored order, and come as a view [..., panels, 16 rows, tiles, a tile's columns].
    """
    panels, rows = _cover(rows, matrix.size[0], PANEL_ROWS)
    tiles, columns = _cover(columns, matrix.size[1], matrix.tile_columns)
    size = PANEL_ROWS * matrix.tile_columns
    block = moved(stored[..., panels, tiles.start * size : tiles.stop * size], device)
    block = block.view(*block.shape[:-1], tiles.stop - tiles.start, PANEL_ROWS, matrix.tile_columns)
    return block.transpose(-3, -2), rows, columns


def restore_planes(
    matrix: Matrix, stored: torch.Tensor, outputs: slice = _ALL, inputs: slice = _ALL, device: Device = None
) -> Planes:
    """A block of a packed matrix, always [..., outputs, inputs], with the shifts of the whole rows."""
    panels, outputs = _cover(outputs, matrix.out_in[0], PANEL_ROWS)
    pairs, inside = _cover(inputs, matrix.out_in[1], 2)
    if inside.start % 2 or inside.stop % 2:
        raise ValueError(f"12-bit weights can be cut at even columns only, not at {inputs.start}:{inputs.stop}")
    if inside.stop == matrix.out_in[1]:
        block = planes_of(moved(stored[..., panels, :], device))
    else:
        low, high, shifts = planes_of(stored[..., panels, :])
        cut = low[..., 2 * pairs.start : 2 * pairs.stop], high[..., pairs], shifts
        block = Planes(*(moved(plane, device) for plane in cut))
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
    covering_tiles(matrix, stored)[0].copy_(rows.unflatten(-1, (-1, matrix.tile_columns)))
    if matrix.blocks:
        stored[..., PANEL_ROWS * matrix.size[1] :] = 0


def planes_of(stored: torch.Tensor) -> Planes:
    """Views of packed panels, each [..., panels, 16 rows, bytes of a row]."""
    pairs = stored.shape[-1] // PANEL_ROWS // 3
    widths = [2 * pairs, pairs, 1]
    parts = stored.split([PANEL_ROWS * width for width in widths], -1)
    return Planes(*(part.unflatten(-1, (PANEL_ROWS, width)) for part, width in zip(parts, widths, strict=True)))


def moved(tensor: torch.Tensor, device: Device) -> torch.Tensor:
    """On `device`. With several threads to fill it, pinned memory is the fastest way to a GPU."""
    if device is None:
        return tensor
    to_gpu = tensor.is_cpu and torch.device(device).type == "cuda"
    if not to_gpu or torch.get_num_threads() == 1 or tensor.nbytes > _LARGEST_PINNED:
        return tensor.to(device)
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
    torch.cuda.current_stream(device).synchronize()  # so that staged copies cannot pile up behind a slow link
    return staged.to(device, non_blocking=True)


def _cover(wanted: slice, size: int, step: int) -> tuple[slice, slice]:
    """The whole steps that hold a range, and where it lies in them."""
    start, stop, stride = wanted.indices(size)
    if stride != 1:
        raise ValueError(f"a block of a converted matrix has no gaps, unlike {wanted}")
    first, stop = start // step, max(start, stop)
    return slice(first, -(-stop // step)), slice(start - first * step, stop - first * step)
