"""Packing bf16 rows as fast as a disk delivers them, and finding the weights that it rounds.

The codes are those of `twelve_bit.split`, which is several times slower. For all but a few weights in 10,000,
dividing a row only lowers the exponent field. Those few are looked up in tables that `split` fills.
"""

import functools

import numpy as np
import torch

from ck_moe import twelve_bit
from ck_moe_weights.buffers import buffer
from ck_moe_weights.panels import planes_of

_EXPONENT_ONE = 1 << 7


def pack_panels(rows: torch.Tensor, stored: torch.Tensor) -> np.ndarray:
    """Write contiguous [panels, 16, depth] into `stored`, and give the flat positions of the weights that changed."""
    bits = rows.view(torch.uint16).numpy()
    divided, spare = (buffer(name, bits.nbytes).view(np.uint16).reshape(bits.shape) for name in ("divided", "spare"))
    is_small = buffer("small", bits.size).view(np.bool_).reshape(bits.shape)

    magnitudes = _in_torch(np.bitwise_and(bits, 0x7FFF, out=divided))
    shifts = twelve_bit.row_shifts(magnitudes.amax(-1, keepdim=True).view(torch.bfloat16)).numpy()
    steps = shifts.astype(np.uint16) * _EXPONENT_ONE
    # Zeros wrap round, and so stay on the quick path: pruned models are half zeros.
    small = _positions(np.less(np.subtract(divided, 1, out=spare), steps + _EXPONENT_ONE - 1, out=is_small))
    torch.minimum(magnitudes, _in_torch(steps), out=magnitudes)
    np.subtract(bits, divided, out=divided)

    small_shifts, changed = shifts.ravel()[small // bits.shape[-1]], np.empty(len(small), np.bool_)
    for shift in np.flatnonzero(np.bincount(small_shifts)):
        chosen = small_shifts == shift
        results, changes = _table(int(shift))
        originals = bits.ravel()[small[chosen]]
        divided.ravel()[small[chosen]], changed[chosen] = results[originals], changes[originals]

    low, high, stored_shifts = (plane.numpy() for plane in planes_of(stored))
    np.copyto(low, divided, casting="unsafe")
    pairs = divided.view(np.uint32)
    pairs |= np.right_shift(pairs, 4, out=spare.view(np.uint32))  # each sign joins its exponent
    pairs &= 0x0F000F00
    pairs *= 0x1001  # the even column's nibble joins the odd one's
    pairs >>= 20
    np.copyto(high, pairs, casting="unsafe")
    stored_shifts[:] = shifts
    return small[changed]


@functools.cache
def _table(shift: int) -> tuple[np.ndarray, np.ndarray]:
    """By a weight's bits: its bits once divided, and whether that rounds it."""
    weights = _in_torch(np.arange(1 << 16, dtype=np.uint16)).view(torch.bfloat16)
    planes = twelve_bit.split(weights, torch.tensor([shift], dtype=torch.uint8))
    return twelve_bit.bits_of(planes).numpy().view(np.uint16), (twelve_bit.join(planes) != weights).numpy()


def _positions(flags: np.ndarray) -> np.ndarray:
    """`flatnonzero`, eight flags at a time."""
    words = flags.ravel().view(np.uint64)
    marked = np.flatnonzero(words != 0)
    word, flag = np.nonzero(words[marked].view(np.bool_).reshape(-1, 8))
    return marked[word] * 8 + flag


def _in_torch(bits: np.ndarray) -> torch.Tensor:
    """The same memory. torch is the faster of the two along rows."""
    return torch.from_numpy(bits.view(np.int16))
