"""The list form of flatmm: groups that each have their own M, N and K, on pre-shuffled weights."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from ck_moe import list_plans
from ck_moe.flat_epilogue import check_inputs, result_dtype, split_scales
from ck_moe.flat_weights import FlatWeights
from ck_moe.launch import dense_or_none, describe, launch
from ck_moe.list_flatmm_kernel import flatmm_list_kernel
from ck_moe.list_outputs import allocate_outputs, output_starts
from ck_moe.list_repack import repacked
from ck_moe.list_tiles import as_operand
from ck_moe.list_upload import offset_from, upload
from ck_moe.opaque import opaque

Optionals = Sequence[torch.Tensor | None]


def flatmm_list(
    a: Sequence[torch.Tensor],
    weights: Sequence[FlatWeights],
    *,
    a_scales: Optionals | None = None,
    multiply: Optionals | None = None,
    add: Optionals | None = None,
    out_dtype: torch.dtype | None = None,
) -> list[torch.Tensor]:
    """`((a * a_scales) @ (w * scales).T + bias) * multiply + add` for each a [M, K] and its one-group weights.

    An entry of `a_scales`, `multiply` or `add` may be None. The results are contiguous views of one buffer.
    """
    for name, entries in (("weights", weights), ("a_scales", a_scales), ("multiply", multiply), ("add", add)):
        if (entries is not None or name == "weights") and (not isinstance(entries, Sequence) or len(entries) != len(a)):
            raise ValueError(f"{name} must be a list with an entry for each of the {len(a)} in a")
    if len(a) == 0:
        return []
    optionals: list[torch.Tensor | None] = []
    for i, (rows, w) in enumerate(zip(a, weights, strict=True)):
        scales, factor, term = (None if entries is None else entries[i] for entries in (a_scales, multiply, add))
        _check_group(rows, a[0], i)
        check_inputs(rows, w, scales, factor, term, f"[{i}]")
        if w.groups != 1:
            raise ValueError(f"weights[{i}] must hold one group, not {w.groups}")
        row_scales, panel_scales = split_scales(rows, scales)
        optionals += [w.block_scales, panel_scales, row_scales, w.column_scales, w.bias, factor, term]
    shapes = [(rows.shape[0], w.n) for rows, w in zip(a, weights, strict=True)]
    buffer, outs = allocate_outputs(shapes, result_dtype(a[0].dtype, out_dtype), a[0].device)
    _flatmm_list(list(a), [w.values for w in weights], [w.n for w in weights], optionals, buffer)
    return outs


def _check_group(rows: torch.Tensor, first: torch.Tensor, i: int) -> None:
    if not isinstance(rows, torch.Tensor) or rows.dim() != 2:
        raise ValueError(f"a[{i}] must be a tensor of shape [M, K]")
    if rows.dtype != first.dtype or rows.device != first.device:
        raise ValueError(f"a[{i}] is {rows.dtype} on {rows.device}, but a[0] is {first.dtype} on {first.device}")


@opaque("out")
def _flatmm_list(
    a: list[torch.Tensor],
    weights: list[torch.Tensor],
    widths: list[int],
    optionals: list[torch.Tensor | None],
    out: torch.Tensor,
) -> None:
    """`optionals` has each group's in turn, in the kernel's order. Groups that have the same ones share a launch."""
    starts, each = output_starts([(len(rows), n) for rows, n in zip(a, widths, strict=True)]), len(optionals) // len(a)
    own = [[dense_or_none(tensor) for tensor in optionals[i * each : (i + 1) * each]] for i in range(len(a))]
    a, kinds = repacked(a), defaultdict(list)
    for i in sorted(range(len(a)), key=lambda i: -a[i].shape[1]):
        if len(a[i]):
            kinds[tuple(None if tensor is None else tensor.dtype for tensor in own[i])].append(i)
    device = describe(out.device)
    plan = list_plans.fitted(list_plans.SMALL, device, list_plans.Operands(a[0].itemsize, False, True))
    plan = replace(plan, fields=plan.fields + each)
    for groups in kinds.values():
        bases, rows = own[groups[0]], []
        for i in groups:
            (m, k), n = a[i].shape, widths[i]
            operands = offset_from(a[0], a[i]), *a[i].stride(), offset_from(weights[0], weights[i]), 1, plan.depth
            extras = (offset_from(base, tensor) for base, tensor in zip(bases, own[i], strict=True))
            rows.append((m, n, k, *operands, starts[i], n, 1, *extras))
        grid = plan.grid(device, plan.tiles(rows))
        arguments = upload(rows, out.device), len(rows), as_operand(a[0]), as_operand(weights[0]), out, *bases, plan
        launch(flatmm_list_kernel, grid, out.device, *arguments, num_warps=plan.warps, maxnreg=plan.registers)
