"""Every layout and weight format goes there and back."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ck_moe import twelve_bit
from ck_moe_weights import convert, panels, pieces
from ck_moe_weights.marker import Matrix
from ck_moe_weights.packing import pack_panels
from tests.weights.checkpoints import LAYOUTS, expert_tensors, same_bytes, tensors_of, write
from tests.weights.round_trip import round_trip


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(tmp_path, small_pieces, layout, pack):
    matrices = round_trip(write(tmp_path / "source", layout), pack)
    assert matrices.keys() == expert_tensors(layout).keys()
    assert {matrix.transposed for matrix in matrices.values()} == {LAYOUTS[layout].transposed}


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(
    layout=st.sampled_from(["per-expert", "fused", "llama4"]),
    hidden=st.integers(1, 70),
    intermediate=st.integers(1, 70),
    pack=st.booleans(),
    shards=st.integers(1, 4),
    piece_bytes=st.sampled_from([100, 3000, 1 << 21]),
)
def test_any_sizes(tmp_path_factory, layout, hidden, intermediate, pack, shards, piece_bytes):
    sizes = {"hidden": hidden * (1 + pack), "intermediate": intermediate * (1 + pack)}
    source = write(tmp_path_factory.mktemp("sizes") / "source", layout, shards=shards, **sizes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_BYTES", piece_bytes)
        assert round_trip(source, pack).keys() == expert_tensors(layout).keys()


def test_a_transposed_matrix_that_is_packed_in_several_blocks(tmp_path):
    assert round_trip(write(tmp_path / "source", "llama4", hidden=1056, intermediate=520), pack=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_floats_are_shuffled_but_not_packed(tmp_path, target, dtype):
    tensors = expert_tensors()
    odd = "model.layers.1.mlp.experts.2.up_proj.weight"
    source = write(tmp_path / "source", tensors=tensors | {odd: tensors[odd].to(dtype)})
    assert round_trip(source).keys() == tensors.keys()
    with pytest.raises(ValueError, match=f"only bfloat16 experts can be packed, and {odd} is F"):
        convert(source, target, pack=True)


@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 128), (256, 256)])
def test_orientation_comes_from_the_architecture_where_a_matrix_is_square(tmp_path, target, hidden, intermediate):
    sizes, stored = {"hidden": hidden, "intermediate": intermediate}, []
    out_in = expert_tensors("fused", **sizes)
    in_out = {name: tensor.mT.contiguous() for name, tensor in out_in.items()}
    for layout, right, wrong in [("fused", out_in, in_out), ("qwen3-vl", in_out, out_in)]:
        convert(write(tmp_path / layout, layout, right, **sizes), tmp_path / f"{layout}-packed", pack=True)
        stored.append(tensors_of(tmp_path / f"{layout}-packed"))
        with pytest.raises(ValueError, match=r"experts\.\w+ is BF16 .* the other orientation"):
            convert(write(tmp_path / f"{layout}-wrong", layout, wrong, **sizes), target)
    assert all(same_bytes(stored[0][name], stored[1][name]) for name in out_in)


def test_fp4_experts_under_an_fp8_config_keep_their_scales(tmp_path):
    tensors = {}
    for name, plain in expert_tensors("deepseek-v4", 64, 32).items():
        tensors[name] = torch.randint(-128, 128, (len(plain), plain.shape[1] // 2), dtype=torch.int8)
        scales = torch.randint(256, (len(plain), plain.shape[1] // 32), dtype=torch.uint8)
        tensors[name.replace(".weight", ".scale")] = scales.view(torch.float8_e8m0fnu)
    config = {"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp4"}
    source = write(tmp_path / "source", "deepseek-v4", tensors, config=config, hidden=64, intermediate=32)
    assert round_trip(source).keys() == expert_tensors("deepseek-v4").keys()


def test_transposed_fp8_stacks_keep_their_scales(tmp_path):
    stacks = expert_tensors("qwen3-vl", dtype=torch.float8_e4m3fn)
    scales = {f"{name}_scale_inv": torch.tensor([[[1.0, 2], [4, 8]]] * 3) for name in stacks}
    assert round_trip(write(tmp_path / "source", "qwen3-vl", stacks | scales)).keys() == stacks.keys()


@pytest.mark.parametrize("top", [0, 1, 14, 15, 16, 17, 30, 127, 141, 142, 143, 253, 254])
def test_the_quick_packer_gives_the_library_codes_for_every_weight(top):
    """Rows of all the bf16 values whose exponent field is at most `top`, each with one at the top."""
    magnitudes = torch.arange((top + 1) << 7, dtype=torch.int32)
    bits = torch.cat([magnitudes, magnitudes - 0x8000]).to(torch.int16).view(16, -1)
    rows = torch.cat([bits, torch.full((16, 2), top << 7, dtype=torch.int16)], 1).view(torch.bfloat16)
    matrix = Matrix("w", "down", tuple(rows.shape), packed=True)
    stored = torch.empty(matrix.stored_shape, dtype=torch.uint8)
    changed = pack_panels(rows[None], stored)
    assert torch.equal(stored, panels.store(matrix, rows))
    moved = twelve_bit.join(twelve_bit.split(rows)).view(torch.int16) != rows.view(torch.int16)
    assert changed.tolist() == moved.flatten().nonzero().flatten().tolist()


def test_rows_of_zeros_and_rows_with_an_outlier(tmp_path):
    tensors = expert_tensors()
    for tensor in tensors.values():
        tensor[0], tensor[1], tensor[2, 5] = 0.0, -0.0, 3e38
    assert round_trip(write(tmp_path / "source", tensors=tensors), pack=True)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_weights_that_are_not_finite_are_shuffled_but_not_packed(tmp_path, target, value):
    tensors, name = expert_tensors(), "model.layers.1.mlp.experts.1.down_proj.weight"
    tensors[name][70, 3] = value
    source = write(tmp_path / "source", tensors=tensors)
    with pytest.raises(ValueError, match=f"cannot pack {name}: .*NaN or an infinity"):
        convert(source, target, pack=True)
    assert list(tmp_path.iterdir()) == [source]
    assert name in round_trip(source)


def test_rows_of_odd_length_are_not_packed(tmp_path, target):
    with pytest.raises(ValueError, match=r"even length .*down_proj.weight has 25"):
        convert(write(tmp_path / "source", intermediate=25), target, pack=True)
