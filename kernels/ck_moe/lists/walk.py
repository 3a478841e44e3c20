"""How a persistent grid shares out the tiles of a list of GEMMs that lies on the GPU."""

import triton
import triton.language as tl

from ck_moe.tile_walk import band_order

SCANNED = tl.constexpr(128)  # problems that a block looks through at once


@triton.jit
def count_tiles(m: tl.tensor, n: tl.tensor, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Down and across."""
    return (m + PLAN.rows - 1) // PLAN.rows, (n + PLAN.columns - 1) // PLAN.columns


@triton.jit
def locate_tile(
    piece: tl.tensor, m: tl.tensor, n: tl.tensor, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which part of K a problem's piece of work covers, and its first row and column."""
    down, across = count_tiles(m, n, PLAN)
    row, column = band_order(piece % (down * across), down, across, PLAN.band)
    return piece // (down * across), row * PLAN.rows, column * PLAN.columns


@triton.jit
def first_leap() -> tl.tensor:
    """From a block's first piece of work to its second. Every other round is dealt backwards, which evens the loads."""
    return 2 * (tl.num_programs(0) - tl.program_id(0)) - 1


@triton.jit
def next_leap(leap: tl.tensor) -> tl.tensor:
    return 2 * tl.num_programs(0) - leap


@triton.jit
def find_work(
    listing: tl.tuple,
    group: tl.tensor,
    piece: tl.tensor,
    lane: tl.tensor,
    count_pieces: tl.constexpr,
    PLAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Count `piece` pieces of work on from the start of a group: the group that this reaches, and its piece.

    When the work runs out, the group lies past the list's end. `lane` counts to SCANNED.
    """
    searching = group < listing.length
    while searching:
        pieces = count_pieces(listing, tl.minimum(group + lane, listing.length - 1), PLAN)
        ends = tl.cumsum(tl.where(group + lane < listing.length, pieces, 0), 0)
        passed = tl.sum((ends <= piece).to(tl.int32), 0)
        group, piece = group + passed, piece - tl.max(tl.where(ends <= piece, ends, 0), 0)
        searching = (passed == SCANNED) & (group < listing.length)
    return group, piece
