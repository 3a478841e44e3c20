"""How a softmax is cut into blocks and tiles: pure functions of its shape and the device."""

from dataclasses import dataclass
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from ck_moe.constants import CompileTime
from ck_moe.launch import Device
from ck_moe.softmax_axes import Rows

VECTOR_BYTES = 16
_SHORTEST_RAGGED = 256


@dataclass(frozen=True)
class Tiling(CompileTime):
    """All sizes are powers of two."""

    rows: int  # for each block
    held: int  # the columns that stay in registers
    sweeps: bool  # whether a block has more columns than that
    step: int  # the columns in one step of a sweep
    depth: int  # how many of those share a running summary
    merged_spans: int  # how many spans' summaries are read at once
    kept_vector: int  # the elements in one load, if they are of different rows
    reduced_vector: int  # and if they are of one
    ragged: bool  # rows start or end inside a vector, and those ends are moved apart from the rest
    ends: int  # the columns of their tile. With fewer elements than threads, Triton would load each many times
    wide_indices: bool
    early: bool = False
    first_policy: str = ""
    last_policy: str = ""
    store_policy: str = ""


class Cut(NamedTuple):
    """The free choices in a plan."""

    rows: int
    held: int
    step: int
    warps: int
    spans: int = 1  # the most blocks that share a row


class Access(NamedTuple):
    vector: int
    ragged: bool


class SoftmaxPlan(NamedTuple):
    tiling: Tiling
    warps: int
    grid: tuple[int, int]
    span: int | None  # the columns of each block, if several share a row


def choose_access(rows: Rows, itemsize: int, aligned: bool) -> Access:
    """`aligned` says that both tensors start at a multiple of VECTOR_BYTES."""
    widest = VECTOR_BYTES // itemsize if aligned else 1
    vector = rows.vector(widest)
    ragged = vector < widest and rows.reduced.elements >= _SHORTEST_RAGGED and rows.misaligned_alike(widest)
    return Access(widest if ragged else vector, ragged)


def _clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))


def choose_cut(rows: Rows, access: Access, device: Device) -> Cut:
    count, length = rows.kept.elements, rows.reduced.elements
    columns = next_power_of_2(length)
    most_warps = 16 if device.arch.startswith("gfx") else 32
    per_thread = _clamp(4 * access.vector, 8, 32)
    largest = most_warps * 32 * (32 if access.vector > 1 else 16)
    together = min(next_power_of_2(count), 32) if rows.interleaved else 1
    if together * columns <= largest and (together * columns <= 8192 or count >= together * device.processors // 2):
        if count * columns < device.processors * 8192:
            per_thread = 8
        if not access.ragged:
            together = _clamp(128 * per_thread // columns, together, next_power_of_2(count))
        return Cut(together, columns, columns, _clamp(together * columns // (32 * per_thread), 1, most_warps))
    blocks = cdiv(count, together)
    if blocks >= device.processors * 3 // 4:
        step = most_warps * 32 * min(per_thread, 16) // together
        return Cut(together, step, step, most_warps)
    step = 256 * min(per_thread, 16) // together
    return Cut(together, step, step, 8, 4 * device.processors // blocks)


def plan_for(rows: Rows, access: Access, cut: Cut) -> SoftmaxPlan:
    count, length = rows.kept.elements, rows.reduced.elements
    span = cdiv(cdiv(length, cut.spans), cut.step) * cut.step
    spans, threads = cdiv(length, span), 32 * cut.warps
    tiling = Tiling(
        rows=cut.rows,
        held=cut.held,
        sweeps=min(span, length) > cut.held,
        step=cut.step,
        depth=_clamp(cut.rows * cut.step // (threads * access.vector), 1, cut.step),
        merged_spans=max(1, 4 * threads // cut.rows),
        kept_vector=access.vector if rows.interleaved else 1,
        reduced_vector=1 if rows.interleaved else access.vector,
        ragged=access.ragged,
        ends=2 * access.vector,
        wide_indices=max(count, length) >= 2**30,
    )
    return SoftmaxPlan(tiling, cut.warps, (cdiv(count, cut.rows), spans), span if spans > 1 else None)
