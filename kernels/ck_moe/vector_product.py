"""One token times rows of weights that go straight from memory to registers, in Gluon.

Warps have chunks of their own, and meet only for the last sum. A dot product's terms may come in any order, so the
weights stay as they were loaded, and the token's values are laid out to match.

`experts` is one id, or a tensor with an id or -1 for each chunk. `first` is the block's first output.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ck_moe.layout import depth_offset, expert_matrix, swap_digits
from ck_moe.packed import decode_words, row_offset, scale_cells, swap_columns
from ck_moe.primitives import below
from ck_moe.strips import strip_offset


class Operands(NamedTuple):
    weights: Any
    scales: Any
    inputs: Any  # a row for each rank
    experts: Any
    first: Any


@gluon.constexpr_function
def product_layout(warps: int) -> Any:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def _weights_layout(elements: int, run: int, warps: int) -> Any:
    """For [chunks, rows, groups, elements]. The four threads of an MMA's row take runs in turn."""
    across = min(4, elements // run)
    return gl.BlockedLayout([1, 1, 1, run], [1, 8, 4 // across, across], [warps, 1, 1, 1], [3, 2, 1, 0])


@gluon.constexpr_function
def _along(layout: Any, axis: int, axes: int) -> Any:
    for other in reversed(range(axes)):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def _expanded(line: gl.tensor, AXIS: gl.constexpr, AXES: gl.constexpr) -> gl.tensor:
    for other in gl.static_range(AXES):
        if other != AXIS:
            line = gl.expand_dims(line, other)
    return line


@gluon.jit
def count_along(SIZE: gl.constexpr, AXIS: gl.constexpr, AXES: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return _expanded(gl.arange(0, SIZE, _along(LAYOUT, AXIS, AXES)), AXIS, AXES)


@gluon.jit
def by_chunk(values: gl.tensor, AXES: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """A scalar as it is, or a value for each chunk ready to broadcast."""
    if len(values.shape) > 0:
        values = _expanded(gl.convert_layout(values, _along(LAYOUT, 0, AXES), assert_trivial=True), 0, AXES)
    return values


@gluon.jit
def row_outputs(first: gl.tensor, index: gl.tensor, W: gl.constexpr) -> gl.tensor:
    """A block's outputs are those whose stored rows are neighbours."""
    return first + index if W.packed else swap_digits(first + index)


@gluon.jit
def _stored_rows(first: gl.tensor, line: gl.tensor, W: gl.constexpr) -> gl.tensor:
    """Along `line`, gate and up alternate in eights."""
    if W.packed or not W.gated:
        row = first * W.halves + line
    else:
        output = first + line // 16 * 8 + line % 8
        row = (output // 32 * 2 + line // 8 % 2) * 32 + output % 32
    return row


@gluon.jit
def load_weights(operands: Operands, step: gl.tensor, W: gl.constexpr, STEP: gl.constexpr) -> gl.tuple:
    """Each plane and the scales."""
    ELEMENTS: gl.constexpr = STEP.depth // STEP.each
    k = step * STEP.depth
    LAYOUT: gl.constexpr = _weights_layout(STEP.group // STEP.each, STEP.run, STEP.warps)
    expert = by_chunk(operands.experts, 4, LAYOUT)
    row = _stored_rows(operands.first, count_along(STEP.rows, 1, 4, LAYOUT), W)
    start = count_along(STEP.chunks, 0, 4, LAYOUT) // STEP.ranks * STEP.width
    start += count_along(STEP.width // STEP.group, 2, 4, LAYOUT) * STEP.group
    element = start // STEP.each + count_along(STEP.group // STEP.each, 3, 4, LAYOUT)
    live = below(row, W.held_rows, STEP.rows) & (expert >= 0)
    inside = live & below(step * ELEMENTS + element, W.panels * W.panel // STEP.each, ELEMENTS)
    matrix = expert_matrix(operands.weights, expert, W)
    planes: gl.tuple = ()
    for plane in gl.static_range(W.planes):
        if W.in_strips:
            cells = matrix + k + (strip_offset(row, W, plane) + element * STEP.each)
        else:
            offsets = row_offset(row, W, STEP.each, plane) + depth_offset(element, W, STEP.each)
            cells = matrix + step * depth_offset(gl.to_tensor(ELEMENTS), W, STEP.each) + offsets
        planes += (gl.load(cells, inside, 0, eviction_policy="evict_first"),)
    scales = 0
    if W.packed:
        cells = scale_cells(operands.scales, expert, row, k // W.group + start // W.group, W)
        scales = gl.load(cells, live & below(k + start, W.depth, STEP.depth), 0)
    return planes, scales


@gluon.jit
def _load_inputs(operands: Operands, step: gl.tensor, W: gl.constexpr, STEP: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, max(2, STEP.width // 32)], [1, 32], [STEP.warps, 1], [1, 0])
    chunk = count_along(STEP.chunks, 0, 2, LAYOUT)
    column = step * STEP.depth + chunk // STEP.ranks * STEP.width + count_along(STEP.width, 1, 2, LAYOUT)
    live = below(column, W.depth, STEP.depth) & (by_chunk(operands.experts, 2, LAYOUT) >= 0)
    return gl.load(operands.inputs + chunk % STEP.ranks * W.depth + column, live, 0.0)


@gluon.jit
def _in_mma_order(tile: gl.tensor, ROWS: gl.constexpr, STEP: gl.constexpr) -> gl.tensor:
    """Renumber the columns, of which a thread holds runs, as mma.sync numbers them."""
    RUN: gl.constexpr = STEP.run * STEP.each
    runs = tile.reshape(STEP.chunks, ROWS, STEP.width // (4 * RUN), 4, RUN // 2, 2)
    return runs.permute(0, 1, 2, 4, 3, 5).reshape(STEP.chunks, ROWS, STEP.width)


@gluon.jit
def multiply_step(product: gl.tensor, loaded: gl.tuple, W: gl.constexpr, STEP: gl.constexpr) -> gl.tensor:
    """Each of the product's eight columns holds the one token."""
    planes, scales = loaded[0]
    MMA: gl.constexpr = product.type.layout
    TOKENS: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    weights = _in_mma_order(decode_words(planes, scales, W) if W.packed else planes[0], STEP.rows, STEP)
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
    inputs = _in_mma_order(swap_columns(loaded[1]) if W.packed and not W.in_strips else loaded[1], 1, STEP)
    inputs = gl.convert_layout(inputs.reshape(STEP.chunks, STEP.width), gl.SliceLayout(2, TOKENS))
    inputs = gl.broadcast(inputs[:, :, None], count_along(8, 2, 3, TOKENS))[0]
    if W.packed and W.bits == 8:
        factors = gl.convert_layout(scales.reshape(STEP.chunks, STEP.rows), gl.SliceLayout(2, MMA), assert_trivial=True)
        product += hopper.mma_v2(weights, inputs, gl.zeros(product.shape, gl.float32, MMA)) * factors[:, :, None]
    else:
        product = hopper.mma_v2(weights, inputs, product)
    return product


@gluon.jit
def all_but_last_step(operands: Operands, first_weights: gl.tuple, W: gl.constexpr, STEP: gl.constexpr) -> gl.tuple:
    """Their product [chunks, rows, 8], and the last step's operands, which are still on their way."""
    loaded = first_weights, _load_inputs(operands, gl.to_tensor(0), W, STEP)
    product = gl.zeros((STEP.chunks, STEP.rows, 8), gl.float32, product_layout(STEP.warps))
    for step in range(1, (W.depth + STEP.depth - 1) // STEP.depth):
        inputs = _load_inputs(operands, step, W, STEP)
        following = load_weights(operands, step, W, STEP), inputs
        product = multiply_step(product, loaded, W, STEP)
        loaded = following
    return product, loaded
