"""Where the Hopper grouped GEMM's results go."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ck_moe.epilogues import store_results
from ck_moe.primitives import below


class Targets(NamedTuple):
    """Pointers. All but `out` may be None."""

    bias: Any
    smoothing: Any  # the next GEMM's
    out: Any
    scales: Any  # of a quantized output
    slots: Any  # without them, rows stay in order
    routing_weights: Any
    extras: Any  # a flatmm's


@gluon.jit
def output_rows(targets: Targets, work: gl.tuple, line: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    """-1 past the end of the tile."""
    place, live = work[1] + line, line < work[2]
    if GEMM.is_up or targets.slots is None:
        row = gl.where(live, place, -1)
    else:
        row = gl.load(targets.slots + place, live, -1)
    return row


@gluon.jit
def store_rows(
    out: gl.tensor,
    values: gl.tensor,
    row: gl.tensor,
    first: gl.tensor,
    column: gl.tensor,
    wanted: gl.tensor,
    GEMM: gl.constexpr,
) -> None:
    BLOCK: gl.constexpr = values.shape[1] * (2 if GEMM.decodes else 1)  # both warpgroups' columns
    inside = (row >= 0) & below(first + column, GEMM.output_width, BLOCK) & wanted
    store_results(out + (row.to(gl.int64) * GEMM.output_width + first) + column, values, inside, GEMM.keep)
