"""Twins of the grouped flatmm. Rows that the kernels do not write are zero here."""

import torch

_BLOCK = 128


def flatmm(
    a: torch.Tensor,
    w: torch.Tensor,
    scales: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    *,
    a_scales: torch.Tensor | None = None,
    multiply: torch.Tensor | None = None,
    add: torch.Tensor | None = None,
) -> torch.Tensor:
    """One group, and so one entry of the list form: a [M, K] and w [N, K]."""
    out = _scaled(a, a_scales, block_rows=1) @ _scaled(w, scales, block_rows=_BLOCK).T
    out = out if bias is None else out + bias.double()
    out = out if multiply is None else out * multiply.double()
    return out if add is None else out + add.double()


def _scaled(matrix: torch.Tensor, scales: torch.Tensor | None, block_rows: int) -> torch.Tensor:
    if scales is None:
        return matrix.double()
    if scales.ndim < 2:
        return matrix.double() * scales.double().reshape(-1, 1)
    rows, columns = matrix.shape
    if scales.shape[1] > 1:
        scales = scales.repeat_interleave(_BLOCK, 1)[:, :columns]
    return matrix.double() * scales.double().repeat_interleave(block_rows, 0)[:rows]


def flatmm_contiguous(
    a: torch.Tensor,
    w: torch.Tensor,
    group_ids: torch.Tensor,
    scales: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    **by_row: torch.Tensor | None,
) -> torch.Tensor:
    """`by_row` are `flatmm`'s keyword arguments."""
    out = a.new_zeros(len(a), w.shape[1], dtype=torch.float64)
    for group in group_ids[(group_ids >= 0) & (group_ids < len(w))].unique().tolist():
        rows = (group_ids == group).nonzero().flatten()
        own = (None if each is None else each[group] for each in (scales, bias))
        extras = {name: each[rows] for name, each in by_row.items() if each is not None}
        out[rows] = flatmm(a.index_select(0, rows), w[group], *own, **extras)
    return out


def masked_ids(counts: torch.Tensor, rows: int) -> torch.Tensor:
    """[groups, rows]: the group of each live row of the masked form, and otherwise -1."""
    live = torch.arange(rows, device=counts.device) < counts[:, None]
    return torch.where(live, torch.arange(len(counts), device=counts.device)[:, None], -1)


def flatmm_masked(
    a: torch.Tensor,
    w: torch.Tensor,
    counts: torch.Tensor,
    scales: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    **by_row: torch.Tensor | None,
) -> torch.Tensor:
    flat = {name: each.flatten(0, 1) for name, each in by_row.items() if each is not None}
    out = flatmm_contiguous(a.flatten(0, 1), w, masked_ids(counts, a.shape[1]).flatten(), scales, bias, **flat)
    return out.unflatten(0, a.shape[:2])
