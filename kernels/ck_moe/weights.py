"""A layer's experts, shuffled and ready for the kernels."""

import functools
from dataclasses import dataclass

import torch

from ck_moe.activation import Activation
from ck_moe.launch import dense, describe
from ck_moe.layout import MatrixLayout, round_up
from ck_moe.plans import Problem
from ck_moe.routing import MAX_EXPERTS

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_layout = functools.cache(MatrixLayout)


@dataclass(frozen=True)
class Experts:
    w13: torch.Tensor  # [E, *up_layout.shape]
    w2: torch.Tensor  # [E, *down_layout.shape]
    hidden: int
    intermediate: int
    activation: Activation
    w13_bias: torch.Tensor | None = None  # [E, 2I], gate first, or [E, I]
    w2_bias: torch.Tensor | None = None  # [E, H]

    def __post_init__(self) -> None:
        count, up = len(self.w13), self.up_layout
        if not 1 <= count <= MAX_EXPERTS:
            raise ValueError(f"w13 holds {count} experts; ck_moe takes 1 to {MAX_EXPERTS}")
        shapes = {
            "w13": up.shape,
            "w2": self.down_layout.shape,
            "w13_bias": (up.halves * up.rows,),
            "w2_bias": (self.hidden,),
        }
        for name, shape in shapes.items():
            tensor = getattr(self, name)
            if tensor is None:
                continue
            if tensor.shape != (count, *shape) or not tensor.is_contiguous():
                raise ValueError(f"{name} must be contiguous with shape {[count, *shape]}, not {list(tensor.shape)}")
            if tensor.device != self.w13.device:
                raise ValueError(f"{name} is on {tensor.device}, but w13 is on {self.w13.device}")

    @property
    def up_layout(self) -> MatrixLayout:
        return _layout(self.intermediate, self.hidden, self.activation.gated)

    @property
    def down_layout(self) -> MatrixLayout:
        return _layout(self.hidden, self.intermediate)

    @property
    def dtype(self) -> torch.dtype:
        """That of the activations, in and out."""
        return self.w13.dtype

    def problem(self, top_k: int, global_experts: int | None = None) -> Problem:
        count, device = len(self.w13), describe(self.w13.device)
        sizes = count, top_k, self.hidden, self.intermediate
        return Problem(*sizes, self.activation.gated, self.dtype, global_experts or count, device)


def prepare_experts(
    w13: torch.Tensor,
    w2: torch.Tensor,
    activation: str | Activation = "silu",
    *,
    w13_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    interleaved: bool = False,
    in_place: bool = False,
) -> Experts:
    """Shuffle w13 [E, 2I, H] (gate rows first; [E, I, H] without a gate) and w2 [E, H, I].

    `interleaved` says that the rows of w13 and its bias come as gate 0, up 0, gate 1 and so on.
    `in_place` gives up the plain weights: where no padding is needed, the result takes over their memory.
    """
    if isinstance(activation, str):
        activation = Activation.named(activation)
    _check_plain(w13, w2, w13_bias, w2_bias, activation)
    _, hidden, intermediate = w2.shape
    if w13_bias is not None and interleaved and activation.gated:
        w13_bias = torch.cat([w13_bias[:, 0::2], w13_bias[:, 1::2]], 1)
    up = _shuffle_stack(w13.detach(), _layout(intermediate, hidden, activation.gated), interleaved, in_place)
    down = _shuffle_stack(w2.detach(), _layout(hidden, intermediate), False, in_place)
    biases = (None if bias is None else dense(bias.detach()) for bias in (w13_bias, w2_bias))
    return Experts(up, down, hidden, intermediate, activation, *biases)


def _check_plain(
    w13: torch.Tensor,
    w2: torch.Tensor,
    w13_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
    activation: Activation,
) -> None:
    """Everything is checked before the first byte is shuffled in place."""
    if w2.ndim != 3 or 0 in w2.shape:
        raise ValueError(f"w2 must be plain weights of shape [experts, hidden, intermediate], not {list(w2.shape)}")
    count, hidden, intermediate = w2.shape
    if count > MAX_EXPERTS:
        raise ValueError(f"w2 holds {count} experts; ck_moe takes at most {MAX_EXPERTS}")
    if 2 * round_up(hidden, 32) * round_up(intermediate, 32) >= 2**31:
        raise ValueError(f"an expert of {hidden} x {intermediate} is too large: w13 must stay under 2**31 weights each")
    rows = intermediate * (1 + activation.gated)
    for name, tensor, shape in (
        ("w13", w13, (count, rows, hidden)),
        ("w2", w2, w2.shape),
        ("w13_bias", w13_bias, (count, rows)),
        ("w2_bias", w2_bias, (count, hidden)),
    ):
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)} to match w2, not {list(tensor.shape)}")
        if tensor.dtype not in DTYPES:
            raise ValueError(f"{name} must be bfloat16, float16 or float32, not {tensor.dtype}")
        if tensor.device != w2.device:
            raise ValueError(f"{name} is on {tensor.device}, but w2 is on {w2.device}")
    if w13.dtype != w2.dtype:
        raise ValueError(f"w13 is {w13.dtype}, but w2 is {w2.dtype}")


def _shuffle_stack(plain: torch.Tensor, layout: MatrixLayout, interleaved: bool, in_place: bool) -> torch.Tensor:
    """One expert at a time, so that the temporary copies stay small."""
    shape = torch.Size((len(plain), *layout.shape))
    fits = shape.numel() == plain.numel() and plain.is_contiguous() and plain.data_ptr() % 16 == 0
    shuffled = plain.view(shape) if in_place and fits else plain.new_empty(shape)
    for source, target in zip(plain, shuffled, strict=True):
        target.copy_(layout.shuffle(source, interleaved))
    return shuffled
