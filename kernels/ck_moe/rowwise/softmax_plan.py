"""How a softmax is cut into blocks and tiles: pure functions of its shape and the device."""

from dataclasses import dataclass
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from ck_moe.constants import CompileTime
from ck_moe.launch import Device
from ck_moe.rowwise.softmax_axes import Rows

VECTOR_BYTES = 16
_SECTOR_BYTES = 32  # the least that memory delivers
_BLOCK_BYTES = 1800  # an H100 starts a block every 1.2 ns, so one that reads less leaves memory idle
_SMALLEST_TILE = 1024
_PAIRED_TILE = 16384  # two such blocks fit on a multiprocessor, and one computes while the other waits
_LARGEST_TILE = 32768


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
    ragged = vector < widest and rows.reduced.elements * itemsize >= _BLOCK_BYTES and rows.misaligned_alike(widest)
    return Access(widest if ragged else vector, ragged)


def _clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))


def _held(together: int, columns: int, wanted: int, most: int) -> Cut:
    """Each thread gets `wanted` elements, or up to `most` if that keeps the block at 8 warps."""
    lane = together * columns // 32
    return Cut(together, columns, columns, max(_clamp(lane // wanted, 1, 8), lane // most))


def _held_rows(rows: Rows, access: Access, itemsize: int, device: Device) -> Cut:
    """Whole rows in registers. The less work there is, the more threads share it."""
    count, length = rows.kept.elements, rows.reduced.elements
    columns = next_power_of_2(length)
    load = count * columns // device.processors
    heavy = load > 65536
    per_thread = 64 // itemsize if heavy else 16 if load > 4096 else 8
    together = 1 if access.ragged else _SMALLEST_TILE // columns
    if heavy and (access.vector > 1 or columns > 256):  # short rows read singly lose more by a second warp
        together = max(together, next_power_of_2(cdiv(_BLOCK_BYTES, length * itemsize)))
    together = _clamp(together, 1, next_power_of_2(count))
    if columns <= 32 * access.vector:  # no row is shared between warps, so more of them cost nothing
        per_thread = max(8, together * columns // 128)
    return _held(together, columns, per_thread, 32)


def _held_strips(rows: Rows, access: Access, itemsize: int, largest: int, device: Device) -> Cut:
    """Neighbouring rows together, so that loads coalesce. Reducing across warps is dear here, so there are few."""
    count, columns = rows.kept.elements, next_power_of_2(rows.reduced.elements)
    plenty = count * columns >= device.processors * _PAIRED_TILE
    width, tile = (2 * _SECTOR_BYTES, 4 * _SMALLEST_TILE) if plenty else (_SECTOR_BYTES, _SMALLEST_TILE)
    together = min(max(width // itemsize, tile // columns), largest // columns, next_power_of_2(count))
    most = 64 if access.vector > 1 else 32
    return _held(together, columns, most if plenty else 16, most)


def _swept(together: int, tile: int, warps: int, spans: int = 1) -> Cut:
    return Cut(together, tile // together, tile // together, warps, spans)


def _split(rows: Rows, access: Access, itemsize: int, device: Device) -> Cut:
    """Blocks share rows, until each multiprocessor has four."""
    count, together, warps = rows.kept.elements, 1, 4
    if rows.interleaved:
        together, warps = min(8 * _SECTOR_BYTES // itemsize, 32 * access.vector, next_power_of_2(count)), 8
    per_thread = 16 if access.ragged else 32
    return _swept(together, warps * 32 * per_thread, warps, max(1, 4 * device.processors // cdiv(count, together)))


def choose_cut(rows: Rows, access: Access, itemsize: int, device: Device) -> Cut:
    count, length = rows.kept.elements, rows.reduced.elements
    largest = _LARGEST_TILE if device.arch.startswith("sm") and access.vector > 1 else _PAIRED_TILE
    # What the blocks on a multiprocessor have swept stays in cache up to about 256 KiB.
    if rows.interleaved:
        if min(_SECTOR_BYTES // itemsize, next_power_of_2(count)) * length <= largest:
            return _held_strips(rows, access, itemsize, largest, device)
        together = 2 * _SECTOR_BYTES // itemsize
        sweep = together * length * itemsize <= 2**18 and count >= together * device.processors // 2
        return _swept(together, largest, 16) if sweep else _split(rows, access, itemsize, device)
    if length > _PAIRED_TILE and length * itemsize <= 2**17 and count > device.processors:
        return _swept(1, _PAIRED_TILE, 16)
    if length <= largest:
        return _held_rows(rows, access, itemsize, device)
    return _swept(1, largest, 16) if count >= device.processors // 2 else _split(rows, access, itemsize, device)


def plan_for(rows: Rows, access: Access, cut: Cut) -> SoftmaxPlan:
    count, length = rows.kept.elements, rows.reduced.elements
    span = cdiv(cdiv(length, cut.spans), cut.step) * cut.step
    spans, threads = cdiv(length, span), 32 * cut.warps
    # With as many summaries as threads, Triton would move the held tile into their layout.
    mergeable = threads // (2 * cut.rows)
    if access.ragged and spans > 1:  # the ends of a row need it all in one block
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
