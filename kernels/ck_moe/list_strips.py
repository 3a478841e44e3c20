"""Stores a wgmma's results a strip of columns at a time, so that the stores can be spread over other work."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ck_moe.fragments import outputs_layout
from ck_moe.list_problems import Matrix, from_corner, store_tile

STRIP = gl.constexpr(32)


@gluon.jit
def to_words(values: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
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
def store_strip(out: Matrix, results: gl.tensor, strip: gl.tensor) -> None:
    """`results` come from `to_words`. `out` must be row-major."""
    if results.dtype == gl.float32:
        values = _pick(results, strip, STRIP)
    else:
        values = _from_words(_pick(results, strip, STRIP // 2), out.start.dtype.element_ty)
    LAYOUT: gl.constexpr = outputs_layout(results.shape[0], STRIP)
    row = gl.arange(0, results.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, STRIP, gl.SliceLayout(0, LAYOUT))[None, :]
    row_major = Matrix(out.start, out.rows, out.columns, out.row_stride, 1)
    store_tile(from_corner(row_major, 0, strip * STRIP), row, column, gl.convert_layout(values, LAYOUT))


@gluon.jit
def store_strips(out: Matrix, results: gl.tensor, first: gl.tensor) -> None:
    """From this strip to the last column of `out`."""
    for strip in range(first, (out.columns + STRIP - 1) // STRIP):
        store_strip(out, results, strip)
