"""Packing panels of bf16 rows as fast as a disk delivers them, and finding the weights that it rounds."""

import numpy as np
import torch

from ck_moe import twelve_bit
from ck_moe_weights.panels import planes_of

_SMALLEST_NORMAL = 1 << 7


def pack_panels(rows: torch.Tensor, stored: torch.Tensor, work: torch.Tensor) -> np.ndarray:
    """Write [panels, 16, depth] into `stored`, and give the flat positions of the weights that changed.

    The codes are those of `twelve_bit.split`. For all but a few weights in 10,000, dividing only lowers the exponent
    field, so only those few go through it. `work` is int16 scratch, shaped like `rows`.
    """
    shifts = twelve_bit.row_shifts(rows)
    bits, steps = rows.view(torch.int16), shifts.to(torch.int16) << 7
    torch.bitwise_and(bits, 0x7FFF, out=work)
    small = np.flatnonzero(work.numpy() < (steps + _SMALLEST_NORMAL).numpy())
    torch.sub(bits, steps, out=work)

    # Each as a row of its own, doubled to make a pair.
    weights = torch.from_numpy(bits.numpy().ravel()[small].repeat(2)).view(torch.bfloat16).unflatten(0, (-1, 2))
    rounded = twelve_bit.split(weights, torch.from_numpy(shifts.numpy().ravel()[small // rows.shape[-1], None]))
    work.numpy().ravel()[small] = twelve_bit.bits_of(rounded)[:, 0].numpy()

    for target, plane in zip(planes_of(stored), twelve_bit.planes_of(work, shifts), strict=True):
        target.copy_(plane)
    return small[(twelve_bit.join(rounded) != weights)[:, 0].numpy()]
