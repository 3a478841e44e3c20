"""Gluon layouts that read shared memory straight into the registers where a tensor core wants each value.

A layout is built from what each bit of a register, lane and warp index adds to the weight's (row, column), mapped to
the block in shared memory. The kernels then reshape what they load, and assert that no data moves.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _doublings(first: int, end: int) -> list[int]:
    return [first << bit for bit in range((end // first).bit_length() - 1)]


@gluon.constexpr_function
def _spread(mma: Any, rows: int, depth: int, chunks: int) -> tuple[Any, Any]:
    """Where registers and warps go from a first tile of 16 x 32. Warps may also share the chunks of the depth."""
    depth_warps, row_warps = [1, *mma.warps_per_cta][-3:-1]
    chunk, shared = depth // chunks, depth // chunks * depth_warps
    registers = [(0, k) for k in _doublings(32, chunk) + _doublings(shared, depth)]
    warps = [(row, 0) for row in _doublings(16, 16 * row_warps)] + [(0, k) for k in _doublings(chunk, shared)]
    return registers + [(row, 0) for row in _doublings(16 * row_warps, rows)], warps


@gluon.constexpr_function
def _layout(registers: Any, lanes: Any, warps: Any, place: Any, shape: Any) -> Any:
    bases = [[place(*step) for step in steps] for steps in (registers, lanes, warps)]
    return gl.DistributedLinearLayout([basis for basis in bases[0] if any(basis)], bases[1], bases[2], [], list(shape))


@gluon.constexpr_function
def _weight_layout(mma: Any, rows: int, depth: int, chunks: int, place: Any, shape: Any) -> Any:
    registers, warps = _spread(mma, rows, depth, chunks)
    return _layout([(0, 4), (8, 0), *registers], [(0, 8), (0, 16), (1, 0), (2, 0), (4, 0)], warps, place, shape)


@gluon.constexpr_function
def words_layout(mma: Any, rows: int, depth: int, chunks: int, shape: Any, bits: int) -> Any:
    """For a block [1, panels, lines, words], where a line may hold several rows."""
    rows_a_line, words = rows // shape[2], depth // shape[1] * bits // 32

    def place(row: int, k: int) -> list[int]:
        word = k * bits // 32
        return [0, word // words, row // rows_a_line, row % rows_a_line * words + word % words]

    return _weight_layout(mma, rows, depth, chunks, place, shape)


@gluon.constexpr_function
def strips_layout(mma: Any, rows: int, depth: int, chunks: int, shape: Any) -> Any:
    """For a block [1, strips, 1, words]."""
    return _weight_layout(mma, rows, depth, chunks, lambda row, k: [0, row // 8, 0, k // 8 * 8 + row % 8], shape)


@gluon.constexpr_function
def scales_layout(mma: Any, rows: int, depth: int, chunks: int, shape: Any) -> Any:
    """For a block [1, groups, rows or eights of them]."""
    return _weight_layout(
        mma, rows, depth, chunks, lambda row, k: [0, k * shape[1] // depth, row * shape[2] // rows], shape
    )


@gluon.constexpr_function
def tokens_layout(mma: Any, chunks: int, shape: Any) -> Any:
    """For a block [tokens, depth] that is mma.sync's second operand. Warps that differ in rows hold the same."""
    registers, warps = _spread(mma, 16, shape[1], chunks)
    registers = [(0, 1), (0, 8), (0, 16), *registers, *((token, 0) for token in _doublings(8, shape[0]))]
    lanes = [(0, 2), (0, 4), (1, 0), (2, 0), (4, 0)]
    return _layout(registers, lanes, [(0, k) for _, k in warps], lambda token, k: [token, k], shape)


@gluon.constexpr_function
def outputs_layout(tokens: int, outputs: int) -> Any:
    """Where wgmma leaves [tokens, outputs] after `swap_digits` on the columns: eight neighbours in each thread."""
    columns = [[0, column] for column in _doublings(1, 8) + _doublings(32, outputs)]
    rows = [[row, 0] for row in [8, *_doublings(64, tokens)]]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(columns + rows, lanes, [[16, 0], [32, 0]], [], [tokens, outputs])


@gluon.constexpr_function
def rows_layout(width: int, bits: int) -> Any:
    """Four warps that move rows of `width` elements in pieces of 16 bytes."""
    across = min(32, width * bits // 128)
    return gl.BlockedLayout([1, 128 // bits], [32 // across, across], [4, 1], [1, 0])
