"""Packing bf16 rows as fast as a disk delivers them, and finding the weights that it rounds.

The codes are those of `twelve_bit.split`, which is several times slower. For all but a few weights in 10,000,
dividing a row only lowers the exponent field. Those few go through `split`, and nothing else is allocated.
"""

import numpy as np
import torch

from ck_moe import twelve_bit
from ck_moe_weights.buffers import buffer
from ck_moe_weights.panels import planes_of

_EXPONENT_ONE = 1 << 7


def pack_panels(rows: torch.Tensor, stored: torch.Tensor) -> np.ndarray:
    """Write contiguous [panels, 16, depth] into `stored`, and give the flat positions of the weights that changed."""
    bits = rows.view(torch.uint16).numpy()
    codes, spare = (buffer(name, bits.nbytes).view(np.uint16).reshape(bits.shape) for name in ("codes", "spare"))
    is_small = buffer("small", bits.size).view(np.bool_).reshape(bits.shape)

    magnitudes = np.bitwise_and(bits, 0x7FFF, out=codes)
    shifts = twelve_bit.row_shifts(_as_bf16(magnitudes.max(-1, keepdims=True))).numpy()
    steps = shifts.astype(np.uint16) * _EXPONENT_ONE
    # Zeros wrap round, and so stay on the quick path: pruned models are half zeros.
    small = _positions(np.less(np.subtract(magnitudes, 1, out=spare), steps + _EXPONENT_ONE - 1, out=is_small))
    np.subtract(np.maximum(magnitudes, steps, out=codes), steps, out=codes)
    codes |= np.bitwise_and(np.right_shift(bits, 4, out=spare), 0x800, out=spare)
    codes.ravel()[small], changed = _round(bits.ravel()[small], shifts.ravel()[small // bits.shape[-1]])

    low, high, stored_shifts = (plane.numpy() for plane in planes_of(stored))
    np.copyto(low, codes, casting="unsafe")
    pairs = codes.view(np.uint32)
    pairs &= 0x0F000F00
    pairs *= 0x1001  # brings the even column's nibble next to the odd one's
    pairs >>= 20
    np.copyto(high, pairs, casting="unsafe")
    stored_shifts[:] = shifts
    return small[changed]


def _positions(flags: np.ndarray) -> np.ndarray:
    """`flatnonzero`, eight flags at a time."""
    words = flags.ravel().view(np.uint64)
    marked = np.flatnonzero(words != 0)
    word, flag = np.nonzero(words[marked].view(np.bool_).reshape(-1, 8))
    return marked[word] * 8 + flag


def _round(bits: np.ndarray, shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes of lone weights, and which of them changed. Each is doubled, to make a row."""
    weights = _as_bf16(bits.repeat(2).reshape(-1, 2))
    planes = twelve_bit.split(weights, torch.from_numpy(shifts[:, None]))
    codes = planes.low.numpy()[:, 0] | (planes.high.numpy()[:, 0] & 15).astype(np.uint16) << 8
    return codes, (twelve_bit.join(planes) != weights).numpy()[:, 0]


def _as_bf16(bits: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(bits).view(torch.bfloat16)
