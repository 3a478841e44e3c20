"""How callers describe quantized experts, and the checks on what they bring."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ck_moe import twelve_bit
from ck_moe.formats import FORMATS
from ck_moe.layout import ROW_GROUP, round_up
from ck_moe.packed import WHOLE, PackedLayout
from ck_moe.strips import StripLayout

Block = tuple[int | None, int | None]  # the rows and columns that share a scale; None is the whole axis


@dataclass(frozen=True)
class Scheme:
    """`dtype` is that of the activations. `quantize_inputs` lets large batches quantize them to the weights' format."""

    format: str
    w13_block: Block
    w2_block: Block
    dtype: torch.dtype = torch.bfloat16
    zero_points: bool = False
    quantize_inputs: bool = False

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise ValueError(f"unknown format {self.format!r}; choose from {', '.join(FORMATS)}")
        known = FORMATS[self.format]
        if self.dtype not in known.dtypes:
            raise ValueError(f"{self.format} needs dtype {' or '.join(map(str, known.dtypes))}, not {self.dtype}")
        if self.zero_points and not known.takes_zero_points:
            raise ValueError(f"{self.format} takes no zero_points")
        if self.quantize_inputs and known.bits != 8:
            raise ValueError(f"quantize_inputs needs an 8-bit format, not {self.format}")
        for name in ("w13_block", "w2_block"):
            block = tuple(getattr(self, name))
            if len(block) != 2 or block[1] not in known.groups:
                raise ValueError(f"{name} of {self.format} must be (rows, one of {known.groups}), not {block}")
            rows = block[0]
            if rows != 1 and not (known.bits == 8 and (rows is None or (rows > 0 and rows % 8 == 0))):
                allowed = "1 row, a multiple of 8 or None" if known.bits == 8 else "1 row"
                raise ValueError(f"{name} of {self.format} must span {allowed}, not {rows}")
            vars(self)[name] = block  # a list would not hash

    @property
    def bits(self) -> int:
        return FORMATS[self.format].bits

    def check(self, hidden: int, intermediate: int) -> None:
        """Raise ValueError with the reason if experts of these sizes cannot run."""
        if self.bits != 8 and (hidden % 2 or intermediate % 2):
            raise ValueError(f"{self.format} needs even hidden and intermediate sizes, not {hidden} and {intermediate}")

    def layouts(self, hidden: int, intermediate: int, gated: bool) -> tuple[PackedLayout, PackedLayout]:
        return _layouts(self, hidden, intermediate, gated)


@functools.cache
def _layouts(scheme: Scheme, hidden: int, intermediate: int, gated: bool) -> tuple[PackedLayout, PackedLayout]:
    scheme.check(hidden, intermediate)

    def encoding(block: Block) -> tuple[str, int, int, torch.dtype, bool]:
        return scheme.format, block[0] or WHOLE, block[1] or WHOLE, scheme.dtype, scheme.zero_points

    strips = scheme.bits == 12 and round_up(intermediate, 8) % ROW_GROUP != 0
    up = PackedLayout(intermediate, hidden, gated, *encoding(scheme.w13_block), feeds_strips=strips)
    return up, (StripLayout if strips else PackedLayout)(hidden, intermediate, False, *encoding(scheme.w2_block))


class Quantized(NamedTuple):
    """A stack of matrices in plain order: weight = (value - zero) * scale. docs/library.md gives the shapes."""

    values: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None = None
    smoothing: torch.Tensor | None = None


TWELVE_BIT = Scheme("bf12", (1, None), (1, None))


@torch.no_grad()
def pack_weights(weights: torch.Tensor) -> Quantized:
    """Finite bf16 weights [..., rows, depth] in the form that TWELVE_BIT takes."""
    if weights.ndim < 2 or not weights.shape[-1]:
        raise ValueError(f"weights must have shape [..., rows, depth], not {list(weights.shape)}")
    if weights.ndim == 2:
        planes = twelve_bit.split(weights)
        return Quantized(twelve_bit.interleave(planes), planes.shifts)
    *rows, depth = weights.shape
    values, shifts = (weights.new_empty(*rows, size, dtype=torch.uint8) for size in (depth // 2 * 3, 1))
    for index, matrix in enumerate(weights):  # one at a time, so that the temporary copies stay small
        values[index], shifts[index] = pack_weights(matrix)[:2]
    return Quantized(values, shifts)


def unpack_weights(packed: Quantized) -> torch.Tensor:
    """The bf16 weights that the kernels compute with."""
    return twelve_bit.join(twelve_bit.deinterleave(packed.values, packed.scales))


Expected = tuple[str, torch.Tensor | None, tuple[int, ...], tuple[torch.dtype, ...]]


def expected_parts(name: str, given: Quantized, layout: PackedLayout, count: int) -> list[Expected]:
    """Each part of `given` with its name, and the shape and dtypes that it must have."""
    known = FORMATS[layout.encoding]
    if given.scales is None:
        raise ValueError(f"{name}.scales must be given")
    if (given.zeros is not None) != layout.zero_points:
        raise ValueError(f"{name}.zeros must be given exactly when the scheme has zero_points")
    if given.smoothing is not None and not known.takes_smoothing:
        raise ValueError(f"{layout.encoding} takes no smoothing, but {name} has it")
    values = count, layout.halves * layout.rows, layout.depth * layout.bits // 8
    scales = count, layout.halves * layout.row_blocks, layout.groups
    return [
        (f"{name}.values", given.values, values, (known.values_dtype,)),
        (f"{name}.scales", given.scales, scales, known.given_scales(layout.dtype)),
        (f"{name}.zeros", given.zeros, scales, (torch.uint8,)),
        (f"{name}.smoothing", given.smoothing, (count, layout.depth), known.given_scales(layout.dtype)),
    ]


def check_ranges(name: str, given: Quantized, encoding: str) -> None:
    """GPTQ's zero points reach 16."""
    for part, tensor, most in (("zeros", given.zeros, 16), ("scales", given.scales, FORMATS[encoding].largest_scale)):
        if tensor is not None and most is not None and not tensor.is_meta and abs(largest := _largest(tensor)) > most:
            least = -most if tensor.is_floating_point() else 0
            raise ValueError(f"{name}.{part} of {encoding} must be from {least} to {most}, not {largest}")


def _largest(tensor: torch.Tensor) -> float:
    return max((extreme.item() for extreme in tensor.aminmax()), key=abs)
