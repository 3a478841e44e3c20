"""Converting one piece, and getting it back with the help of its record. Results last until the thread's next call."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from ck_moe_weights import panels
from ck_moe_weights.buffers import buffer
from ck_moe_weights.marker import PANEL_ROWS, Matrix
from ck_moe_weights.packing import pack_panels
from ck_moe_weights.pieces import Piece
from ck_moe_weights.records import ROUNDED, Record, checksum
from ck_moe_weights.shards import ITEM_BYTES

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # which keep every bit
_BLOCK_BYTES = 1 << 21  # worked on at a time, to stay in the cache


def encode(piece: Piece, plain: np.ndarray) -> tuple[np.ndarray, Record]:
    """The stored bytes. Raises ValueError, naming the tensor, for weights that cannot be packed."""
    if not (matrix := piece.matrix):
        return plain, Record.of(plain, plain, b"")
    stored, rounded = buffer("stored", piece.stored.size), []
    for start, rows, target in _blocks(piece, matrix, plain, stored):
        if not rows.is_contiguous():
            # torch transposes several times faster between contiguous tensors.
            rows = _spare("rows", rows).copy_(_spare("columns", rows.T).copy_(rows.T).T)
        if not matrix.packed:
            panels.fill_tiles(matrix, panels.whole_panels(rows), target)
            continue
        try:
            positions = pack_panels(panels.whole_panels(rows).view(torch.bfloat16), target)
        except ValueError as error:
            raise ValueError(f"cannot pack {piece.tensor.name}: {error}") from error
        rounded.append(found := np.empty(len(positions), ROUNDED))
        found["position"], found["bits"] = start + positions, rows.numpy().ravel()[positions]
    return stored, Record.of(plain, stored, b"".join(each.data for each in rounded))


def decode(piece: Piece, stored: np.ndarray, record: Record) -> np.ndarray | None:
    """The plain bytes, or None if the piece or its record is damaged."""
    if not record.vouches_for(stored):
        return None
    plain = stored
    if matrix := piece.matrix:
        plain, rounded = buffer("plain", piece.plain.size), np.frombuffer(record.rounded, ROUNDED)
        for start, rows, source in _blocks(piece, matrix, plain, stored):
            block = replace(matrix, shape=tuple(rows.shape), transposed=False)
            values = panels.restore(block, source).contiguous().view(rows.dtype)
            count = bisect_left(rounded["position"], start + rows.numel())
            values.numpy().ravel()[rounded["position"][:count] - start] = rounded["bits"][:count]
            rows.copy_(values)
            rounded = rounded[count:]
    return plain if checksum(plain) == record.plain_sum else None


def _blocks(
    piece: Piece, matrix: Matrix, plain: np.ndarray, stored: np.ndarray
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Views of a few panels at a time: how many weights come before them, their plain rows, and their stored form."""
    integers = _INTEGERS[ITEM_BYTES[piece.tensor.dtype]]
    items = torch.from_numpy(plain).view(integers)
    rows = items.view(-1, piece.rows).T if matrix.packed and matrix.transposed else items.view(piece.rows, -1)
    width = matrix.stored_shape[-1]
    stored_panels = torch.from_numpy(stored).view(torch.uint8 if matrix.packed else integers).view(-1, width)
    step = max(1, _BLOCK_BYTES // (PANEL_ROWS * rows.shape[1] * rows.element_size()))
    for first in range(0, len(stored_panels), step):
        row = first * PANEL_ROWS
        yield row * rows.shape[1], rows[row : row + step * PANEL_ROWS], stored_panels[first : first + step]


def _spare(name: str, like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(buffer(name, like.nbytes)).view(like.dtype).view(like.shape)
