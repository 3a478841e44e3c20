"""From plain weights to Experts: every check first, then the shuffle."""

import math
from collections.abc import Callable

import torch

from ck_moe.activation import Activation
from ck_moe.launch import FLOATS, dense_or_none
from ck_moe.layout import ROW_GROUP, round_up
from ck_moe.packed import PackedLayout
from ck_moe.quantized import TWELVE_BIT, Expected, Quantized, Scheme, check_ranges, expected_parts, pack_weights
from ck_moe.routing import MAX_EXPERTS
from ck_moe.weights import Experts, Layout, Matrices, check_smoothing, layouts

Plain = torch.Tensor | Quantized
_PIECES = 32


@torch.no_grad()
def prepare_experts(
    w13: Plain,
    w2: Plain,
    activation: str | Activation = "silu",
    *,
    scheme: Scheme | None = None,
    w13_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    interleaved: bool = False,
    in_place: bool = False,
    pack: bool = False,
) -> Experts:
    """Shuffle w13 [E, 2I, H] (gate rows first; [E, I, H] without a gate) and w2 [E, H, I].

    With a `scheme`, both are `Quantized`.
    `interleaved` says that the rows of w13 and its bias come as gate 0, up 0, gate 1 and so on.
    `in_place` gives up the plain weights: where no padding is needed, the result takes over their memory.
    `pack` holds bf16 weights in 12 bits, in memory of their own.
    """
    if isinstance(activation, str):
        activation = Activation.named(activation)
    hidden, intermediate = _sizes(w13, w2, scheme)
    up_layout, down_layout = layouts(hidden, intermediate, activation.gated, scheme)
    _check(w13, w2, w13_bias, w2_bias, up_layout, down_layout)
    if pack:
        if not (isinstance(w13, torch.Tensor) and isinstance(w2, torch.Tensor)):
            raise ValueError("pack is for plain bfloat16 weights, with no scheme")
        up_layout, down_layout = TWELVE_BIT.layouts(hidden, intermediate, activation.gated)
        w13, w2, scheme, in_place = _packed("w13", w13), _packed("w2", w2), TWELVE_BIT, True
    if w13_bias is not None and interleaved and activation.gated:
        w13_bias = torch.cat([w13_bias[:, 0::2], w13_bias[:, 1::2]], 1)
    up = _shuffle(w13, w13_bias, up_layout, interleaved, in_place)
    down = _shuffle(w2, w2_bias, down_layout, False, in_place)
    return Experts.of(up, down, hidden, intermediate, activation, scheme)


def _packed(name: str, weights: torch.Tensor) -> Quantized:
    try:
        return pack_weights(weights)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _values(plain: Plain) -> torch.Tensor:
    return plain.values if isinstance(plain, Quantized) else plain


def _sizes(w13: Plain, w2: Plain, scheme: Scheme | None) -> tuple[int, int]:
    if any(isinstance(plain, Quantized) != (scheme is not None) for plain in (w13, w2)):
        raise ValueError(
            "w13 and w2 must both be Quantized when there is a scheme, and both tensors when there is none"
        )
    shape = _values(w2).shape
    if len(shape) != 3 or 0 in shape:
        raise ValueError(f"w2 must be plain weights of shape [experts, hidden, intermediate], not {list(shape)}")
    count, hidden, intermediate = shape[0], shape[1], shape[2] * 8 // scheme.bits if scheme else shape[2]
    if count > MAX_EXPERTS:
        raise ValueError(f"w2 holds {count} experts; ck_moe takes at most {MAX_EXPERTS}")
    if 2 * round_up(hidden, ROW_GROUP) * round_up(intermediate, ROW_GROUP) >= 2**31:
        raise ValueError(f"an expert of {hidden} x {intermediate} is too large: w13 must stay under 2**31 weights each")
    return hidden, intermediate


def _expected(name: str, plain: Plain, bias: torch.Tensor | None, layout: Layout, count: int) -> list[Expected]:
    rows = count, layout.halves * layout.rows
    parts: list[Expected] = [(name, _values(plain), (*rows, layout.depth), FLOATS)]
    if isinstance(plain, Quantized) and isinstance(layout, PackedLayout):
        parts = expected_parts(name, plain, layout, count)
    return [*parts, (f"{name}_bias", bias, rows, FLOATS)]


def _check(
    w13: Plain, w2: Plain, w13_bias: torch.Tensor | None, w2_bias: torch.Tensor | None, up: Layout, down: Layout
) -> None:
    """Everything is checked before the first byte is shuffled in place."""
    count, device = len(_values(w2)), _values(w2).device
    for name, tensor, shape, dtypes in (
        *_expected("w13", w13, w13_bias, up, count),
        *_expected("w2", w2, w2_bias, down, count),
    ):
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)} to match w2, not {list(tensor.shape)}")
        if tensor.dtype not in dtypes:
            allowed = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise ValueError(f"{name} must be {allowed}, not {tensor.dtype}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but w2 is on {device}")
    if _values(w13).dtype != _values(w2).dtype:
        raise ValueError(f"w13 is {_values(w13).dtype}, but w2 is {_values(w2).dtype}")
    if isinstance(w13, Quantized) and isinstance(w2, Quantized):
        check_smoothing(w13.smoothing, w2.smoothing)
        assert isinstance(up, PackedLayout)
        check_ranges("w13", w13, up.encoding)
        check_ranges("w2", w2, up.encoding)


def _shuffle(plain: Plain, bias: torch.Tensor | None, layout: Layout, interleaved: bool, in_place: bool) -> Matrices:
    source = _values(plain).detach()
    scales = smoothing = None
    if isinstance(plain, Quantized) and isinstance(layout, PackedLayout):
        scales = source.new_empty(len(source), *layout.scales_shape, dtype=layout.scales_dtype)
        given, zeros, smoothing = plain[1:]
        fill_in_pieces(
            scales, lambda e: layout.shuffle_scales(given[e], None if zeros is None else zeros[e], interleaved)
        )
    shape, dtype = (len(source), *layout.shape), source.dtype if scales is None else torch.int32
    fits = math.prod(shape) * dtype.itemsize == source.nbytes and source.is_contiguous() and source.data_ptr() % 16 == 0
    values = source.flatten().view(dtype).view(shape) if in_place and fits else source.new_empty(shape, dtype=dtype)
    fill_in_pieces(values, lambda e: layout.shuffle(source[e], interleaved))
    return Matrices(values, scales, *(dense_or_none(t if t is None else t.detach()) for t in (bias, smoothing)))


def fill_in_pieces(stack: torch.Tensor, make: Callable[[slice], torch.Tensor]) -> None:
    """A few experts at a time: the temporary copies stay small, and the launches few."""
    step = max(1, len(stack) // _PIECES)
    for first in range(0, len(stack), step):
        stack[first : first + step] = make(slice(first, first + step))
