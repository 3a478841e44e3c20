"""The compile-time facts of one grouped GEMM that are not in its weights' layout or its plan."""

from dataclasses import dataclass

from ck_moe.constants import CompileTime


@dataclass(frozen=True)
class GemmRule(CompileTime):
    is_up: bool
    tile: int
    input_width: int
    slots_per_input: int  # how many slots share a row of the input
    output_width: int
    output_panel: int  # 0 unless the output is quantized
    quantized: bool  # the input
    decodes: bool  # the weights, to 16 bits
    keep: bool
    flat: bool = False  # a flatmm: no GEMM comes before it, and it has an epilogue of its own
