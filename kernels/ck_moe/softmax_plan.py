"""How a softmax is cut into blocks and tiles: pure functions of its shape and the device."""

from dataclasses import dataclass
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from ck_moe.constants import CompileTime
from ck_moe.launch import Device
from ck_moe.softmax_axes import Rows

VECTOR_BYTES = 16
_SECTOR_BYTES = 32  # the least that memory delivers
_SMALLEST_TILE = 1024  # with fewer elements, starting the blocks takes longer than their loads
_SHORTEST_RAGGED = 513


@dataclass(frozen=True)
class Tiling(CompileTime):
    """All sizes are powers of two."""

    rows: int  # for each block
    held: int  # the columns that stay in registers
    sweeps: bool  # whether a block has more columns than that
    step: int  # the columns in one step of a sweep
    depth: int  # how many of those share a running summary
    merged_spans: int  # the summaries of a row that a block can merge itself; more take a launch of their own
    kept_vector: int  # the elements in one load, if they are of different rows
    reduced_vector: int  # and if they are of one
    ragged: bool  # rows start or end inside a vector, and those ends are moved apart from the rest
    cache_hints: bool  # keep in cache what is read twice, at the expense of the rest
    wide_indices: bool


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
    registers: int | None  # the most for each thread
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


def _held_rows(rows: Rows, access: Access, device: Device) -> Cut:
    """Whole rows in registers. The less work there is, the more threads share it."""
    count, columns = rows.kept.elements, next_power_of_2(rows.reduced.elements)
    load = count * columns // device.processors
    per_thread = 8 if load <= 4096 else 16 if load <= 65536 else 32
    together = 1 if access.ragged else _clamp(_SMALLEST_TILE // columns, 1, next_power_of_2(count))
    if columns <= 32 * access.vector:  # no row is shared between warps, so more of them cost nothing
        per_thread = 8 if access.vector < 8 else min(per_thread, 16)
    return _held(together, columns, per_thread, 32)


def _held_strips(rows: Rows, access: Access, itemsize: int, largest: int, device: Device) -> Cut:
    """Neighbouring rows together, so that loads coalesce. Reducing across warps is dear here, so there are few."""
    count, columns = rows.kept.elements, next_power_of_2(rows.reduced.elements)
    plenty = count * columns >= device.processors * 16384
    together = max((64 if plenty else _SECTOR_BYTES) // itemsize, (4096 if plenty else _SMALLEST_TILE) // columns)
    together = min(together, largest // columns, next_power_of_2(count))
    most = 64 if access.vector > 1 else 32
    return _held(together, columns, most if plenty else 16, most)


def _held(together: int, columns: int, wanted: int, most: int) -> Cut:
    """Each thread gets `wanted` elements, or up to `most` if that keeps the block at 8 warps."""
    warps = together * columns // 32
    return Cut(together, columns, columns, max(_clamp(warps // wanted, 1, 8), warps // most))


def _swept(rows: Rows, access: Access, itemsize: int, device: Device) -> Cut:
    count, length = rows.kept.elements, rows.reduced.elements
    if not rows.interleaved and count >= device.processors // 3:
        # Two blocks on a multiprocessor overlap their phases, but only short rows then stay in cache.
        paired = length * itemsize <= 2**17 and count >= 2 * device.processors
        tile = 16384 if paired or access.vector == 1 else 32768
        return Cut(1, tile, tile, 16)
    together = min(min(256 // itemsize, 32 * access.vector), next_power_of_2(count)) if rows.interleaved else 1
    warps = 8 if count * length >= device.processors * 16384 else 4
    step = max(1, warps * 32 * (4 * warps) // together)
    return Cut(together, step, step, warps, max(1, 4 * device.processors // cdiv(count, together)))


def choose_cut(rows: Rows, access: Access, itemsize: int, device: Device) -> Cut:
    largest = 32768 if device.arch.startswith("sm") and access.vector > 1 else 16384
    fewest = min(_SECTOR_BYTES // itemsize, next_power_of_2(rows.kept.elements)) if rows.interleaved else 1
    if fewest * rows.reduced.elements > largest:
        return _swept(rows, access, itemsize, device)
    return (
        _held_strips(rows, access, itemsize, largest, device) if rows.interleaved else _held_rows(rows, access, device)
    )


def plan_for(rows: Rows, access: Access, cut: Cut) -> SoftmaxPlan:
    count, length = rows.kept.elements, rows.reduced.elements
    span = cdiv(cdiv(length, cut.spans), cut.step) * cut.step
    spans, threads = cdiv(length, span), 32 * cut.warps
    # With as many summaries as threads, Triton would move the held tile into their layout.
    mergeable = threads // (2 * cut.rows)
    if access.ragged and spans > 1:
        access = Access(1, ragged=False)
    tiling = Tiling(
        rows=cut.rows,
        held=cut.held,
        sweeps=min(span, length) > cut.held,
        step=cut.step,
        depth=_clamp(cut.rows * cut.step // (threads * access.vector), 1, cut.step),
        merged_spans=mergeable if 1 < spans <= mergeable else 1,
        kept_vector=access.vector if rows.interleaved else 1,
        reduced_vector=1 if rows.interleaved else access.vector,
        ragged=access.ragged,
        cache_hints=length > cut.held,
        wide_indices=max(count, length) >= 2**30,
    )
    # Left alone, ptxas may take a few more, and so halve the blocks that fit on a multiprocessor.
    registers = 64 if cut.warps == 16 and cut.rows * max(cut.held, cut.step) <= 32 * threads else None
    return SoftmaxPlan(tiling, cut.warps, registers, (cdiv(count, cut.rows), spans), span if spans > 1 else None)
