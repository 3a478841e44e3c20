"""What is particular to 12-bit weights. The tests of quantized formats run them too."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ck_moe
from ck_moe import reference, twelve_bit
from ck_moe.plans import GemmPlan, GroupedPlan
from tests.kernels import plans
from tests.kernels.layers import Layer, assert_accurate, assert_same_bits, examples, poisoned_call
from tests.kernels.quantized_layers import QuantizedLayer, to_expert
from tests.kernels.test_quantized_exact import assert_exact, integer_layer

LARGEST = torch.finfo(torch.bfloat16).max
on_both_paths = pytest.mark.parametrize("path", plans.paths(ck_moe.TWELVE_BIT))


def dequantized(packed):
    """By the reference, which shares no code with the packing."""
    stack = ck_moe.Quantized(packed.values[None], packed.scales[None])
    return reference.dequantize(stack, "bf12", (1, None), gated=False)[0]


def assert_barely_moved(weights):
    packed = ck_moe.pack_weights(weights)
    held, exact = dequantized(packed), weights.double()
    largest = exact.abs().amax(1, keepdim=True)
    assert ((held - exact).abs() <= largest * 2.0**-22).all()
    near = exact.abs() >= largest * 2.0**-14
    assert torch.equal(held[near], exact[near])
    assert torch.equal(ck_moe.unpack_weights(packed).double(), held)
    assert_same_bits(ck_moe.pack_weights(ck_moe.unpack_weights(packed)).values, packed.values)


def run_packed(layer, *batch, plan):
    return poisoned_call(ck_moe.fused_experts, batch[0], layer.prepare(pack=True), *batch[1:], plan=plan)


@pytest.mark.parametrize("largest", [0, 2.0**-133, 2.0**-113, 2.0**-112, 2.0**-111, 1, 2.0**14, 2.0**15, LARGEST])
def test_every_bf16_beside_a_rows_largest(device, largest):
    every = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16)
    smaller = every[every.double().abs() <= largest]
    assert_barely_moved(torch.stack([smaller, torch.full_like(smaller, largest)], 1))


@examples(40)
@given(seed=st.integers(0, 2**31), depth=st.integers(1, 40), spread=st.sampled_from([0, 5, 20, 250]))
def test_no_weight_moves_far(device, seed, depth, spread):
    torch.manual_seed(seed)
    exponents = torch.randint(-135, 126, (16, 1)) - torch.randint(spread + 1, (16, 2 * depth))
    weights = torch.randn(16, 2 * depth).clamp(-3, 3) * 2.0 ** exponents.double() * (torch.rand(16, 2 * depth) > 0.2)
    assert_barely_moved(weights.to(device, torch.bfloat16))


def test_a_part_of_a_row_packs_as_it_does_in_the_whole(device):
    weights = (torch.randn(8, 64) * 2.0 ** torch.randint(-25, 1, (8, 64))).to(device, torch.bfloat16)
    part = twelve_bit.split(weights[:, 22:40], twelve_bit.row_shifts(weights))
    assert_same_bits(twelve_bit.interleave(part), ck_moe.pack_weights(weights).values[:, 33:60])


@on_both_paths
def test_every_code_and_shift_in_both_matrices(device, path):
    """One matrix holds the codes, each at every place in a word. The other is an identity, and so is x."""
    size, scheme = 256, ck_moe.TWELVE_BIT
    row, column = torch.arange(size, device=device)[:, None], torch.arange(size, device=device)
    codes = (16 * row + column // 32 + column % 2 * 8 + 1031 * (column % 32 // 2)) % 4096
    even, odd = codes[:, 0::2], codes[:, 1::2]
    values = torch.stack([even % 256, odd % 256, even // 256 + odd // 256 * 16], -1).flatten(1).byte()
    # From 7 on every weight is a normal number, which fp32 arithmetic keeps on any GPU.
    tested = ck_moe.Quantized(values, (row * 5 % 233 + 7).byte())
    eye = torch.eye(size, device=device)[None]
    x = eye[0, : 32 if device.type == "cpu" else size].bfloat16()
    for matrix in ("w13", "w2"):
        layer = QuantizedLayer.of(scheme, torch.cat([0 * eye, eye], 1), eye, "relu2")
        layer.w13_bias = torch.cat([eye.sum(1), 0 * eye.sum(1)], 1).bfloat16()  # The gate passes all.
        for part, wanted in zip(getattr(layer, matrix)[:2], tested[:2], strict=True):
            part[0, -size:] = wanted
        outs = [layer.run(rows, *to_expert(0, rows), plan=path) for rows in x.split(plans.ONE_KERNEL_TOKENS)]
        assert torch.equal(torch.cat(outs).double(), dequantized(tested).T[: len(x)])


@on_both_paths
def test_zeros_outliers_and_empty_rows(device, path):
    layer = Layer.random(device, experts=4, bias=True)
    for matrices in (layer.w13, layer.w2):
        matrices *= torch.rand(matrices.shape).to(device) > 0.3
        matrices[:, 3::16] = 0
        matrices[:, 5::16, 7] = 300
    layer.w13[0], layer.w2[1] = 0, 0
    batch = layer.batch(12)
    assert_accurate(run_packed(layer, *batch, plan=path), layer.expected(*batch))


@on_both_paths
@pytest.mark.parametrize(
    ("inputs", "up", "down"), [(120, -120, 0), (-120, 120, 0), (0, 55, -110), (0, -55, 110), (0, 0, 120), (0, 0, -110)]
)
def test_any_finite_size_of_activations_and_weights(device, path, inputs, up, down):
    """The numbers are powers of two by which the inputs and each matrix grow."""
    layer = Layer.random(device, experts=2, activation="relu2")
    layer.w13 *= 2.0**up
    layer.w2 *= 2.0**down
    x, *routes = layer.batch(4)
    if abs(up) == 55:  # The gate is squared, so only up's half may grow.
        layer.w13[:, :128] *= 2.0**-up
        layer.w13[:, 128:] *= 2.0**up
    expected = layer.expected(x * 2.0**inputs, *routes)
    assert expected.bfloat16().isfinite().all()
    assert_accurate(run_packed(layer, x * 2.0**inputs, *routes, plan=path), expected)


@on_both_paths
@pytest.mark.parametrize(("intermediate", "activation"), [(80, "relu2"), (88, "relu2_no_mul"), (358, "relu2")])
def test_sizes_that_end_inside_a_panel_are_exact(device, path, intermediate, activation):
    on_gpu = device.type == "cuda"
    sizes = {"hidden": 1312 if on_gpu else 160, "intermediate": intermediate}
    layer = integer_layer(device, ck_moe.TWELVE_BIT, experts=2, activation=activation, **sizes)
    assert_exact(layer, path, 1500 if on_gpu and path != "one-kernel" else plans.ONE_KERNEL_TOKENS)


def test_blocks_narrower_than_a_panel_write_all_the_padding(device):
    layer = Layer.random(device, experts=2, hidden=64, intermediate=48, activation="swigluoai", bias=True)
    plan, batch = GroupedPlan(16, GemmPlan(rows=32), GemmPlan(rows=64)), layer.batch(3)
    assert_accurate(run_packed(layer, *batch, plan=plan), layer.expected(*batch))


@pytest.mark.parametrize("intermediate", [64, 80, 88, 176, 232, 360])
def test_packing_takes_three_quarters_and_spares_the_source(device, intermediate):
    layer = Layer.random(device, experts=2, hidden=256, intermediate=intermediate, activation="swigluoai", bias=True)
    before = layer.w13.clone()
    experts = layer.prepare(pack=True, in_place=True, interleaved=True)
    held = sum(part.nbytes for part in (experts.w13, experts.w2, experts.w13_scales, experts.w2_scales))
    assert held <= 0.76 * (layer.w13.nbytes + layer.w2.nbytes)
    assert_same_bits(layer.w13, before)
    assert_same_bits(experts.up_layout.unshuffle(experts.w13, interleaved=True), ck_moe.pack_weights(before).values)
    assert_same_bits(experts.down_layout.unshuffle(experts.w2), ck_moe.pack_weights(layer.w2).values)


@pytest.mark.parametrize("matrix", ["w13", "w2"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_weights_that_are_not_finite_are_refused(device, matrix, value):
    layer = Layer.random(device, experts=2)
    getattr(layer, matrix)[1, 5, 9] = value
    with pytest.raises(ValueError, match=f"{matrix}: .*NaN or an infinity"):
        layer.prepare(pack=True)


def test_what_cannot_be_packed_is_refused(device):
    with pytest.raises(ValueError, match=r"only bfloat16 .* not torch\.float16"):
        Layer.random(device, dtype=torch.float16).prepare(pack=True)
    with pytest.raises(ValueError, match="even hidden and intermediate sizes, not 128 and 33"):
        Layer.random(device, intermediate=33).prepare(pack=True)
    with pytest.raises(ValueError, match="pack is for plain bfloat16"):
        QuantizedLayer.random(device, "int4").prepare(pack=True)
    for shape in ((), (4,), (4, 0)):
        with pytest.raises(ValueError, match=r"\[\.\.\., rows, depth\]"):
            ck_moe.pack_weights(torch.zeros(shape, dtype=torch.bfloat16))


def test_a_shift_that_would_overflow_is_refused(device):
    layer = QuantizedLayer.random(device, "bf12")
    layer.w2.scales[1, 2] = twelve_bit.LARGEST_SHIFT + 1
    with pytest.raises(ValueError, match=r"w2\.scales of bf12 must be from 0 to 239, not 240"):
        layer.prepare()
