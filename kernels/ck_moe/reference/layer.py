"""Twins of the MoE layer and its parts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

if TYPE_CHECKING:
    from ck_moe import Activation, Quantized, Routing, Scheme

Block = tuple[int | None, int | None]
Gemm = Callable[[torch.Tensor, int], torch.Tensor]  # an expert's rows times its matrix

_LARGEST_CODE = {"fp8": 448.0, "int8": 127.0}
_INT4_ZERO = 8

_SCORES = {
    "softmax": lambda logits: logits.softmax(dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.logaddexp(logits, torch.zeros_like(logits)).sqrt(),
}


def _best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """Indices of each row's highest scores; unlike `topk`, ties go to the lowest index."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def route(
    logits: torch.Tensor, routing: Routing, padding: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Weights (float64) and ids (int32), each [T, top_k], best first."""
    scores = _SCORES[routing.scoring](logits.double())
    ranked = scores if routing.bias is None else scores + routing.bias.double()
    if routing.num_groups > 1:
        groups = ranked.unflatten(-1, (routing.num_groups, -1))
        members = 1 if routing.bias is None else 2
        group_scores = groups.gather(-1, _best(groups, members)).sum(dim=-1)
        dropped = torch.ones_like(group_scores, dtype=torch.bool)
        dropped.scatter_(-1, _best(group_scores, routing.top_groups), False)
        ranked = groups.masked_fill(dropped[..., None], -torch.inf).flatten(-2)
    ids = _best(ranked, routing.top_k)
    weights = scores.gather(-1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
    weights = weights * routing.scale
    if padding is not None:
        weights, ids = weights.masked_fill(padding[:, None], 0), ids.masked_fill(padding[:, None], -1)
    return weights, ids.int()


def _soft_cap(values: torch.Tensor, cap: float | None) -> torch.Tensor:
    return cap * torch.tanh(values / cap) if cap else values


def activate(projected: torch.Tensor, activation: Activation) -> torch.Tensor:
    """[..., 2I] with the gate first, or [..., I] when not gated, to [..., I]."""
    projected = projected.double()
    gate, up = projected.chunk(2, dim=-1) if activation.gated else (projected, torch.ones_like(projected))
    limit = activation.limit or torch.inf
    match activation.kind:
        case "silu":
            gate = gate.clamp(max=limit)
            return gate * torch.sigmoid(activation.alpha * gate) * (up.clamp(-limit, limit) + activation.beta)
        case "gelu":
            return F.gelu(gate) * up
        case "gelu_tanh":
            return F.gelu(gate, approximate="tanh") * up
        case "relu2":
            return F.relu(gate).square() * up
        case "swiglustep":
            return F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
        case "situ":
            return _soft_cap(gate, activation.gate_cap) * torch.sigmoid(gate) * _soft_cap(up, activation.up_cap)
    raise ValueError(f"unknown activation kind {activation.kind!r}")


def local_ids(ids: torch.Tensor, num_experts: int, expert_map: torch.Tensor | None = None) -> torch.Tensor:
    """Each id as one of this rank's `num_experts` experts, or -1."""
    ids = ids.long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map.long()[ids * known], -1)
    return torch.where((ids >= 0) & (ids < num_experts), ids, -1)


def sort_slots(
    ids: torch.Tensor, num_experts: int, tile: int, expert_map: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Slots (token * top_k + choice) by expert, as [tiles, tile] padded with -1, and each tile's expert."""
    local = local_ids(ids, num_experts, expert_map).flatten()
    groups = [(local == expert).nonzero().flatten() for expert in range(num_experts)]
    tiles = [F.pad(slots, (0, -len(slots) % tile), value=-1).view(-1, tile) for slots in groups]
    owners = torch.tensor([len(group) for group in tiles], device=ids.device)
    return torch.cat(tiles), torch.repeat_interleave(owners)


def fused_experts(
    x: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
    activation: Activation,
    weights: torch.Tensor,
    ids: torch.Tensor,
    expert_map: torch.Tensor | None = None,
    *,
    w13_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    weight_on_input: bool = False,
) -> torch.Tensor:
    """The experts' weighted sum, [T, H]. Only one expert is widened at a time, so real layers fit on a GPU."""
    up, down = functools.partial(_linear, w13, w13_bias), functools.partial(_linear, w2, w2_bias)
    return _weighted_sum(x, up, down, activation, weights, local_ids(ids, len(w13), expert_map), weight_on_input)


def _weighted_sum(
    x: torch.Tensor,
    up: Gemm,
    down: Gemm,
    activation: Activation,
    weights: torch.Tensor,
    local: torch.Tensor,
    weight_on_input: bool,
) -> torch.Tensor:
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in local[local >= 0].unique().tolist():
        tokens, choices = (local == expert).nonzero(as_tuple=True)
        weight = weights[tokens, choices, None].double()
        rows = x[tokens].double() * (weight if weight_on_input else 1)
        hidden = activate(up(rows, expert), activation)
        out.index_add_(0, tokens, down(hidden, expert) * (1 if weight_on_input else weight))
    return out


def _linear(matrices: torch.Tensor, biases: torch.Tensor | None, rows: torch.Tensor, expert: int) -> torch.Tensor:
    return F.linear(rows, matrices[expert].double(), None if biases is None else biases[expert].double())


def _power_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """From its bits, since a GPU's exp2 need not be exact."""
    return (exponents + 1023 << 52).view(torch.float64)


def _decode(values: torch.Tensor, format: str) -> torch.Tensor:
    if format in _LARGEST_CODE:
        return values.double()
    if format == "bf12":  # a sign, four exponent bits with bf16's bias, and seven mantissa bits
        even, odd, high = values.long().unflatten(-1, (-1, 3)).unbind(-1)
        codes = torch.stack([even + high % 16 * 256, odd + high // 16 * 256], dim=-1).flatten(-2)
        exponent, fraction = codes >> 7 & 15, (codes & 127).double() / 128
        magnitude = (fraction + (exponent > 0)) * _power_of_two(exponent.clamp(min=1) - 127)
        return torch.where(codes >= 2048, -magnitude, magnitude)
    codes = torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)
    if format == "int4":
        return codes.double()
    if format == "mxfp4":  # e2m1: a sign, two exponent bits with a bias of 1, and one mantissa bit
        exponent, fraction = codes >> 1 & 3, (codes & 1).double() / 2
        magnitude = torch.where(exponent == 0, fraction, (1 + fraction) * _power_of_two(exponent.long() - 1))
        return torch.where(codes >= 8, -magnitude, magnitude)
    raise ValueError(f"unknown format {format!r}")


def dequantize(quantized: Quantized, format: str, block: Block, gated: bool, interleaved: bool = False) -> torch.Tensor:
    """(value - zero) * scale, as [E, rows, depth] with the gate rows first even if they came `interleaved`.

    Smoothing belongs to the inputs, and is left out.
    """

    def by_half(tensor: torch.Tensor, alternating: bool) -> torch.Tensor:
        halves = 2 if gated else 1
        return tensor.unflatten(1, (-1, halves)).transpose(1, 2) if alternating else tensor.unflatten(1, (halves, -1))

    values = by_half(_decode(quantized.values, format), interleaved)
    rows, depth = values.shape[2:]

    def for_each_weight(per_block: torch.Tensor) -> torch.Tensor:
        per_block = by_half(per_block.double(), interleaved and block[0] == 1)
        per_row = per_block.repeat_interleave(block[0] or rows, dim=2)[:, :, :rows]
        return per_row.repeat_interleave(block[1] or depth, dim=3)[..., :depth]

    scales = quantized.scales
    if format == "mxfp4":  # e8m0: an exponent with a bias of 127, and 255 for NaN
        scales = _power_of_two(scales.long() - 127).masked_fill(scales == 255, torch.nan)
    if format == "bf12":
        scales = _power_of_two(scales.long())
    if format == "int4":
        values = values - (_INT4_ZERO if quantized.zeros is None else for_each_weight(quantized.zeros))
    return (values * for_each_weight(scales)).flatten(1, 2)


def round_activations(rows: torch.Tensor, format: str, group: int | None = None) -> torch.Tensor:
    """What is left of `rows` once quantized to fp8 or int8, with a scale for each row's `group` columns, or all."""
    width = rows.shape[-1]
    group = group or width
    groups = F.pad(rows.double(), (0, -width % group)).unflatten(-1, (-1, group))
    scales = groups.abs().amax(dim=-1, keepdim=True) / _LARGEST_CODE[format]
    scaled = groups / scales.masked_fill(scales == 0, 1)
    codes = scaled.to(torch.float8_e4m3fn).double() if format == "fp8" else scaled.round()
    return (codes * scales).flatten(-2)[..., :width]


def quantized_experts(
    x: torch.Tensor,
    w13: Quantized,
    w2: Quantized,
    scheme: Scheme,
    activation: Activation,
    weights: torch.Tensor,
    ids: torch.Tensor,
    expert_map: torch.Tensor | None = None,
    *,
    w13_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    weight_on_input: bool = False,
    input_groups: tuple[int | None, int | None] | None = None,
) -> torch.Tensor:
    """`fused_experts` on the dequantized weights, gate rows first, with any smoothing applied to each GEMM's input.

    `input_groups` then quantizes the inputs of the two GEMMs, as `round_activations` does with that group.
    """

    def gemm(index: int, stack: Quantized, block: Block, gated: bool, biases: torch.Tensor | None) -> Gemm:
        parts = {name: part for name, part in stack._asdict().items() if part is not None}

        def multiply(rows: torch.Tensor, expert: int) -> torch.Tensor:
            one = stack._replace(**{name: part[expert, None] for name, part in parts.items()})
            if one.smoothing is not None:
                rows = rows * one.smoothing.double()
            if input_groups is not None:
                rows = round_activations(rows, scheme.format, input_groups[index])
            bias = None if biases is None else biases[expert].double()
            return F.linear(rows, dequantize(one, scheme.format, block, gated)[0], bias)

        return multiply

    up, down = gemm(0, w13, scheme.w13_block, activation.gated, w13_bias), gemm(1, w2, scheme.w2_block, False, w2_bias)
    return _weighted_sum(x, up, down, activation, weights, local_ids(ids, len(w13.values), expert_map), weight_on_input)
