"""The stored layout, with no files."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ck_moe import twelve_bit
from ck_moe_weights import panels
from ck_moe_weights.marker import Marker, Matrix, name_pattern

DTYPES = [torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int32]
quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)


@st.composite
def blocks(draw, packed):
    """A matrix's kind, its values, and a block of it."""
    step, dtype = (2, torch.bfloat16) if packed else (1, draw(st.sampled_from(DTYPES)))
    size = [draw(st.integers(1, 40)) * draw(st.sampled_from([step, 16])) for _ in range(2)]
    shape = (*draw(st.sampled_from([(), (3,)])), *size)
    plain = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 50).to(dtype)
    rows, columns = (slice(*sorted(draw(st.integers(0, each)) for _ in range(2))) for each in size)
    return Matrix("w", "down", shape, draw(st.booleans()), packed), plain, rows, columns


@quick
@given(blocks(packed=False))
def test_any_block_comes_back(case):
    matrix, plain, rows, columns = case
    stored = panels.store(matrix, plain)
    assert stored.shape == matrix.stored_shape != plain.shape
    assert torch.equal(panels.restore(matrix, stored, rows, columns).float(), plain[..., rows, columns].float())


@quick
@given(blocks(packed=True))
def test_any_packed_block_is_what_packing_at_load_gives(case):
    matrix, plain, rows, columns = case
    stored = panels.store(matrix, plain)
    assert stored.shape == matrix.stored_shape
    planes = twelve_bit.split(plain.mT if matrix.transposed else plain)
    rounded = twelve_bit.join(planes).mT if matrix.transposed else twelve_bit.join(planes)
    assert torch.equal(panels.restore(matrix, stored, rows, columns), rounded[..., rows, columns])

    outputs, inputs = (columns, rows) if matrix.transposed else (rows, columns)
    first, last = inputs.start // 2, inputs.stop // 2
    low, high, shifts = panels.restore_planes(matrix, stored, outputs, slice(2 * first, 2 * last))
    assert torch.equal(low, planes.low[..., outputs, 2 * first : 2 * last])
    assert torch.equal(high, planes.high[..., outputs, first:last])
    assert torch.equal(shifts, planes.shifts[..., outputs, :])


def test_cuts_at_tile_edges_commute_with_the_shuffle():
    plain = torch.randn(64, 128).bfloat16()
    whole, share = (Matrix("w", "down", shape) for shape in [(64, 128), (32, 64)])
    assert torch.equal(panels.store(whole, plain)[2:, 64 * 16 :], panels.store(share, plain[32:, 64:]))


def test_gpt_oss_blocks_cannot_be_reshaped_into_rows():
    plain = torch.randint(256, (2, 64, 3, 16), dtype=torch.uint8)
    matrix = Matrix("w", "gate_up", tuple(plain.shape))
    stored = panels.store(matrix, plain)
    assert torch.equal(panels.restore_whole(matrix, stored), plain)
    with pytest.raises(RuntimeError, match="invalid for input"):
        stored.view(2, 64, -1)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("columns", [slice(None), slice(10, 50)])
def test_a_block_can_be_restored_on_another_device(packed, columns):
    matrix, plain = Matrix("w", "down", (40, 96), packed=packed), torch.randn(40, 96).bfloat16()
    block = panels.restore(matrix, panels.store(matrix, plain), slice(3, 20), columns, "meta")
    assert block.is_meta
    assert block.shape == plain[3:20, columns].shape


def test_bad_cuts_are_refused():
    matrix = Matrix("w", "down", (16, 8), packed=True)
    stored = torch.zeros(matrix.stored_shape, dtype=torch.uint8)
    with pytest.raises(ValueError, match="even columns"):
        panels.restore_planes(matrix, stored, inputs=slice(1, 4))
    with pytest.raises(ValueError, match="no gaps"):
        panels.restore(matrix, stored, slice(0, 8, 2))


def test_the_marker_tells_stored_tensors_from_plain_ones():
    name = "model.layers.10.mlp.experts.2.w1.weight"
    matrix = Matrix(name_pattern(name), "gate", (88, 80))
    marker = Marker.from_config(json.loads(json.dumps({"ck_moe": Marker(False, (matrix,)).as_json()})))
    assert matrix.pattern == "model.layers.*.mlp.experts.*.w1.weight"
    assert marker.classify(name, torch.Size([6, 1280])) == matrix
    assert marker.classify(name, (88, 80)) is None
    assert marker.classify(name + "_scale", (6, 1280)) is None
    assert Marker.from_config({}) is None


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ({"version": 2, "anything": "else"}, "format 2.*upgrade vllm-ck-moe"),
        (True, "no format version"),
        ({"version": "1"}, "no format version"),
        ({"version": 1, "packed": False}, "damaged.*matrices"),
        ({"version": 1, "packed": False, "matrices": []}, "lists no matrices"),
        ({"version": 1, "packed": False, "matrices": [{"shape": [1, 2]}]}, "damaged"),
    ],
)
def test_a_newer_or_damaged_marker_is_refused(marker, message):
    with pytest.raises(ValueError, match=message):
        Marker.from_config({"ck_moe": marker})
