"""The two warpgroups that multiply in `hopper.py`. Each has half of a tile's rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ck_moe.feeder import Ring, advance, await_stage, await_work, release_previous
from ck_moe.fragments import outputs_layout
from ck_moe.grouped_scaled import product_of_8_bits
from ck_moe.lists.problems import Listing, Matrix, from_corner, load_gemm, part_of_output, store_tile

_STRIP = gl.constexpr(32)


@gluon.jit
def _to_words(values: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Round, and put 16-bit neighbours in one register; left to itself, ptxas would give each its own."""
    if DTYPE != gl.float32:
        pairs = values.to(DTYPE).to(gl.uint16, bitcast=True).reshape(values.shape[0], values.shape[1] // 2, 2)
        values = gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", gl.split(pairs), gl.uint32, True, 1)
    return values


@gluon.jit
def _from_words(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    pairs = gl.join(words.to(gl.uint16), (words >> 16).to(gl.uint16))
    return pairs.reshape(words.shape[0], 2 * words.shape[1]).to(DTYPE, bitcast=True)


@gluon.jit
def _pick(values: gl.tensor, index: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """The index-th WIDTH columns. Registers cannot be indexed at run time, so keep one half, and again."""
    HALF: gl.constexpr = values.shape[1] // 2
    left, right = gl.split(values.reshape(values.shape[0], 2, HALF).permute(0, 2, 1))
    kept = gl.where(index & HALF // WIDTH == 0, left, right)
    return kept if HALF == WIDTH else _pick(kept, index, WIDTH)


@gluon.jit
def _store_strip(out: Matrix, results: gl.tensor, strip: gl.tensor) -> None:
    """`results` come from `_to_words`. `out` must be row-major."""
    if results.dtype == gl.float32:
        values = _pick(results, strip, _STRIP)
    else:
        values = _from_words(_pick(results, strip, _STRIP // 2), out.start.dtype.element_ty)
    LAYOUT: gl.constexpr = outputs_layout(results.shape[0], _STRIP)
    row = gl.arange(0, results.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, _STRIP, gl.SliceLayout(0, LAYOUT))[None, :]
    row_major = Matrix(out.start, out.rows, out.columns, out.row_stride, 1)
    store_tile(from_corner(row_major, 0, strip * _STRIP), row, column, gl.convert_layout(values, LAYOUT))


@gluon.jit
def _store_strips(out: Matrix, results: gl.tensor, first: gl.tensor) -> None:
    """From this strip to the last column of `out`."""
    for strip in range(first, (out.columns + _STRIP - 1) // _STRIP):
        _store_strip(out, results, strip)


@gluon.jit
def _operand(block: gl.shared_memory_descriptor, TRANSPOSED: gl.constexpr) -> gl.shared_memory_descriptor:
    return block.permute((1, 0)) if TRANSPOSED else block


@gluon.jit
def _output_tile(listing: Listing, work: gl.tuple, PLAN: gl.constexpr, HALF: gl.constexpr) -> Matrix:
    group_and_part, row, _, column = work
    whole = load_gemm(listing, group_and_part // listing.parts, PLAN).out
    out = from_corner(
        part_of_output(listing, whole, group_and_part % listing.parts), row + HALF * PLAN.rows // 2, column
    )
    return Matrix(out.start, out.rows, gl.minimum(out.columns, PLAN.columns), out.row_stride, out.column_stride)


@gluon.jit
def _multiply_16_bits(ring: Ring, listing: Listing, PLAN: gl.constexpr, HALF: gl.constexpr) -> None:
    """16-bit results wait in registers, and a strip of them is stored in each step of the next tile."""
    DTYPE: gl.constexpr = listing.out.dtype.element_ty
    HOLDS: gl.constexpr = DTYPE.primitive_bitwidth == 16
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PLAN.columns, 16])
    zero, zeros = listing.length * 0, gl.zeros((PLAN.rows // 2, PLAN.columns), gl.float32, MMA)
    held, held_at = _to_words(zeros, DTYPE), Matrix(listing.out, zero, zero, zero.to(gl.int64), zero.to(gl.int64))
    stage, phase = 0, 0
    work = await_work(ring, stage, phase)
    while work[2] > 0:
        product = hopper.warpgroup_mma_init(zeros)
        for step in range(work[2]):
            await_stage(ring, stage, phase)
            a = _operand(ring.tokens.index(2 * stage + HALF), PLAN.a_transposed)
            b = _operand(ring.weights.index(stage), PLAN.b_transposed)
            product = hopper.warpgroup_mma(a, b, product, use_acc=step > 0, is_async=True)
            product = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (product,)))
            release_previous(ring, stage, step > 0)
            if HOLDS:
                if step * _STRIP < held_at.columns:
                    _store_strip(held_at, held, step)
            stage, phase = advance(stage, phase, PLAN.stages)
        if HOLDS:
            _store_strips(held_at, held, work[2])
        held_at = _output_tile(listing, work, PLAN, HALF)
        total = hopper.warpgroup_mma_wait(0, (product,))
        release_previous(ring, stage, True)
        held = _to_words(total, DTYPE)
        if not HOLDS:
            _store_strips(held_at, held, 0)
        work = await_work(ring, stage, phase)
    if HOLDS:
        _store_strips(held_at, held, 0)


@gluon.jit
def _multiply_fp8(ring: Ring, listing: Listing, PLAN: gl.constexpr, HALF: gl.constexpr) -> None:
    stage, phase = 0, 0
    work = await_work(ring, stage, phase)
    while work[2] > 0:
        total, stage, phase = product_of_8_bits(ring, stage, phase, work[2], None, False, HALF)
        _store_strips(_output_tile(listing, work, PLAN, HALF), _to_words(total, listing.out.dtype.element_ty), 0)
        work = await_work(ring, stage, phase)


@gluon.jit
def multiply(ring: Ring, listing: Listing, PLAN: gl.constexpr, HALF: gl.constexpr) -> None:
    if ring.tokens.dtype.is_fp8():
        _multiply_fp8(ring, listing, PLAN, HALF)
    else:
        _multiply_16_bits(ring, listing, PLAN, HALF)
