"""A layer's experts, shuffled and ready for the kernels."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ck_moe.activation import Activation
from ck_moe.launch import describe
from ck_moe.layout import MatrixLayout
from ck_moe.packed import PackedLayout
from ck_moe.plans import Problem
from ck_moe.quantized import Scheme
from ck_moe.routing import MAX_EXPERTS

Layout = MatrixLayout | PackedLayout


class Matrices(NamedTuple):
    """What one of the two GEMMs reads of the experts."""

    values: torch.Tensor
    scales: torch.Tensor | None
    bias: torch.Tensor | None
    smoothing: torch.Tensor | None


@functools.cache
def layouts(hidden: int, intermediate: int, gated: bool, scheme: Scheme | None) -> tuple[Layout, Layout]:
    if scheme is not None:
        return scheme.layouts(hidden, intermediate, gated)
    return MatrixLayout(intermediate, hidden, gated), MatrixLayout(hidden, intermediate)


def check_smoothing(w13_smoothing: torch.Tensor | None, w2_smoothing: torch.Tensor | None) -> None:
    if (w13_smoothing is None) != (w2_smoothing is None):
        raise ValueError("smoothing must be given for both matrices or for neither")


@dataclass(frozen=True)
class Experts:
    w13: torch.Tensor  # [E, *up_layout.shape]
    w2: torch.Tensor  # [E, *down_layout.shape]
    hidden: int
    intermediate: int
    activation: Activation
    w13_bias: torch.Tensor | None = None  # [E, 2I], gate first, or [E, I]
    w2_bias: torch.Tensor | None = None  # [E, H]
    scheme: Scheme | None = None
    w13_scales: torch.Tensor | None = None  # [E, *up_layout.scales_shape]
    w2_scales: torch.Tensor | None = None
    w13_smoothing: torch.Tensor | None = None  # [E, H]
    w2_smoothing: torch.Tensor | None = None  # [E, I]

    @classmethod
    def of(
        cls, up: Matrices, down: Matrices, hidden: int, intermediate: int, activation: Activation, scheme: Scheme | None
    ) -> "Experts":
        quantization = scheme, up.scales, down.scales, up.smoothing, down.smoothing
        return cls(up.values, down.values, hidden, intermediate, activation, up.bias, down.bias, *quantization)

    def __post_init__(self) -> None:
        if not 1 <= len(self.w13) <= MAX_EXPERTS:
            raise ValueError(f"w13 holds {len(self.w13)} experts; ck_moe takes 1 to {MAX_EXPERTS}")
        check_smoothing(self.w13_smoothing, self.w2_smoothing)
        self._check("w13", self.up, self.up_layout)
        self._check("w2", self.down, self.down_layout)

    def _check(self, name: str, matrices: Matrices, layout: Layout) -> None:
        values, scales, bias, smoothing = matrices
        self._check_tensor(name, values, layout.shape)
        if bias is not None:
            self._check_tensor(f"{name}_bias", bias, (layout.halves * layout.rows,))
        if isinstance(layout, PackedLayout):
            if scales is None or (values.dtype, scales.dtype) != (torch.int32, layout.scales_dtype):
                raise ValueError(f"this scheme needs {name} in torch.int32 and {name}_scales in {layout.scales_dtype}")
            self._check_tensor(f"{name}_scales", scales, layout.scales_shape)
            if smoothing is not None:
                self._check_tensor(f"{name}_smoothing", smoothing, (layout.depth,))
        elif scales is not None or smoothing is not None:
            raise ValueError(f"{name} has scales or smoothing, but there is no scheme")

    def _check_tensor(self, name: str, tensor: torch.Tensor, each: tuple[int, ...]) -> None:
        shape = self.w13.shape[0], *each
        if tensor.shape != shape or not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous with shape {list(shape)}, not {list(tensor.shape)}")
        if tensor.device != self.w13.device:
            raise ValueError(f"{name} is on {tensor.device}, but w13 is on {self.w13.device}")

    @property
    def up(self) -> Matrices:
        return Matrices(self.w13, self.w13_scales, self.w13_bias, self.w13_smoothing)

    @property
    def down(self) -> Matrices:
        return Matrices(self.w2, self.w2_scales, self.w2_bias, self.w2_smoothing)

    @property
    def up_layout(self) -> Layout:
        return layouts(self.hidden, self.intermediate, self.activation.gated, self.scheme)[0]

    @property
    def down_layout(self) -> Layout:
        return layouts(self.hidden, self.intermediate, self.activation.gated, self.scheme)[1]

    @property
    def dtype(self) -> torch.dtype:
        """That of the activations, in and out."""
        return self.w13.dtype if self.scheme is None else self.scheme.dtype

    def problem(self, top_k: int, global_experts: int | None = None) -> Problem:
        count, device = len(self.w13), describe(self.w13.device)
        sizes = count, top_k, self.hidden, self.intermediate
        quantization = self.scheme, self.w13_smoothing is not None
        return Problem(*sizes, self.activation.gated, self.dtype, global_experts or count, device, *quantization)
