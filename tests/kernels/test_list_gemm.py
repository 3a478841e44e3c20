"""`grouped_gemm` against its twin. On small integers every sum is exact, so the results must be equal."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ck_moe
from ck_moe import reference
from ck_moe.launch import describe, recording
from ck_moe.lists import plans
from tests.kernels.layers import assert_accurate, assert_same_bits, bits, examples
from tests.kernels.list_cases import BF16, FP8, FP16, LAYOUTS, PLANS, assert_exact, forced, gemms, matrix
from tests.kernels.offline import H100, TARGETS

# Whole vectors with a last step that is short, ragged sides, and each size 0.
SIZES = [(144, 272, 400), (67, 35, 77), (0, 16, 16), (16, 0, 16), (16, 48, 0), (1, 1, 1)]
KINDS = [*((BF16, layout) for layout in LAYOUTS), (FP16, "cr"), (FP8, "rc"), (FP8, "cr")]


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(("dtype", "layout"), KINDS, ids=str)
def test_exact_in_every_plan_and_layout(device, plan, dtype, layout):
    a, b = gemms(SIZES, layout, dtype, device)
    with forced(plan):
        outs = ck_moe.grouped_gemm(a, b)
    assert {out.dtype for out in outs} == {BF16 if dtype == FP8 else dtype}
    assert all(out.is_contiguous() for out in outs)
    assert_exact(outs, reference.grouped_gemm(a, b))


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(("dtype", "split_k", "out_dtype"), [(BF16, 3, BF16), (FP8, 17, torch.float32)], ids=str)
def test_exact_with_k_split(device, plan, dtype, split_k, out_dtype):
    a, b = gemms([(20, 144 if split_k < 8 else 16, 400), *SIZES[2:], (5, 35, 77)], "rc", dtype, device)
    with forced(plan):
        outs = ck_moe.grouped_gemm(a, b, split_k=split_k, out_dtype=out_dtype)
    assert {out.dtype for out in outs} == {out_dtype}
    assert_exact(outs, reference.grouped_gemm(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(("dtype", "layout"), [*KINDS[:4], (FP8, "rc")], ids=str)
def test_exact_when_each_block_passes_through_many_groups(device, plan, dtype, layout):
    """Short and long tiles in turn keep the ring, the descriptors and the held results all changing."""
    sides = torch.randint(1, 700, (300, 3))
    sides[::2] = sides[::2] // 16 * 16
    a, b = gemms([*sides.tolist(), (4100, 3000, 640), (2000, 8000, 16)], layout, dtype, device)
    expected = torch.cat([each.flatten() for each in reference.grouped_gemm(a, b)])
    with forced(plan):
        for _ in range(5):  # A race shows only now and then.
            assert_exact([torch.cat([out.flatten() for out in ck_moe.grouped_gemm(a, b)])], [expected])


views = st.fixed_dictionaries(
    {"major": st.sampled_from("rc"), "offset": st.sampled_from([0, 0, 1, 8]), "step": st.sampled_from([1, 1, 2])}
)
sides = st.integers(0, 70) | st.sampled_from([16, 64, 80])


@examples(12)
@given(
    st.lists(st.tuples(sides, sides, sides, views, views), min_size=1, max_size=4),
    st.sampled_from([(BF16, None), (BF16, 2), (FP8, None)]),
)
def test_any_mix_of_sizes_layouts_strides_and_alignments(device, groups, kind):
    dtype, split_k = kind
    a = [matrix(m, k, dtype=dtype, device=device, **view) for m, _, k, view, _ in groups]
    b = [matrix(k, n, dtype=dtype, device=device, **view) for _, n, k, _, view in groups]
    assert_exact(ck_moe.grouped_gemm(a, b, split_k=split_k), reference.grouped_gemm(a, b))


def test_broadcast_and_overlapping_operands(device):
    line = matrix(1, 160, "r", BF16, device)[0]
    a = [line[:32].expand(9, 32), line.unfold(0, 32, 8)]
    b = [line[:32, None].expand(32, 24), line.unfold(0, 32, 8).T]
    assert_exact(ck_moe.grouped_gemm(a, b), reference.grouped_gemm(a, b))


def test_only_operands_that_cannot_be_read_as_vectors_are_copied(device):
    def kernels(*operands):
        with recording(describe(device)) as launches:
            ck_moe.grouped_gemm(*operands)
        return [each.kernel.__name__ for each in launches if "upload" not in each.kernel.__name__]

    for layout in LAYOUTS:
        assert kernels(*gemms([(8, 24, 40)] * 3, layout, BF16, device)) == ["portable_kernel"]
    assert kernels(*gemms([(3, 5, 32)] * 3, "rc", FP8, device)) == ["portable_kernel"]
    assert kernels(*gemms([(8, 24, 41)] * 3, "rc", BF16, device)) == ["_repack_kernel", "portable_kernel"]


def test_no_groups():
    assert ck_moe.grouped_gemm([], []) == []


def test_more_groups_than_one_launch_uploads(device):
    a, b = gemms([(1 + i % 3, 2, 1 + i % 5) for i in range(40)], "rr", BF16, device)
    assert_exact(ck_moe.grouped_gemm(a, b), reference.grouped_gemm(a, b))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP8], ids=str)
def test_a_long_k_is_split_accurately_and_repeatably(device, dtype):
    sizes = [(9, 48, 2304)]
    assert plans.choose_parts(sizes, H100) > 1
    a, b = gemms(sizes, "rc", dtype, device, whole=False)
    before = [each.clone() for each in a + b]
    (out,) = ck_moe.grouped_gemm(a, b)
    assert_accurate(out, reference.grouped_gemm(a, b)[0])
    assert_same_bits(ck_moe.grouped_gemm(a, b)[0], out)
    for given_tensor, copy in zip(a + b, before, strict=True):
        assert torch.equal(given_tensor.float(), copy.float())


@pytest.mark.gpu
@pytest.mark.parametrize("plan", PLANS)
def test_fp8_sums_grow_past_what_the_tensor_core_holds(device, plan):
    """Its own sums keep about 14 bits, and would stop counting."""
    a = torch.ones(16, 2**17 + 16, device=device).to(FP8)
    with forced(plan):
        (out,) = ck_moe.grouped_gemm([a], [a.T], out_dtype=torch.float32, split_k=1)
    assert out.unique().tolist() == [a.shape[1]]


def test_every_fp8_code_has_its_value_and_a_nan_keeps_to_its_row(device):
    codes = torch.arange(256, device=device).to(torch.uint8).view(FP8)[:, None]
    (out,) = ck_moe.grouped_gemm([codes], [torch.ones(1, 1, device=device).to(FP8)])
    torch.testing.assert_close(out.float(), codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("plan", PLANS)
def test_offsets_past_32_bits(device, plan):
    rows = torch.empty(3, 2**30 + 64, dtype=BF16, device=device)[:, :64].copy_(matrix(3, 64, "r", BF16, device))
    with forced(plan):
        assert_exact(ck_moe.grouped_gemm([rows], [rows.T]), reference.grouped_gemm([rows], [rows.T]))


def test_the_plan_follows_the_sizes():
    def tiles(sizes, *operands, device=H100):
        return plans.choose_tiles(sizes, device, plans.Operands(*operands), parts=1)

    large = [(4096, 4096, 4096)] * 2
    assert tiles(large, 2, True, False) == tiles(large, 1, False, True) == plans.HOPPER
    assert tiles(large, 1, False, False) == tiles(large, 2, False, False, device=TARGETS["sm80"][1]) == plans.LARGE
    assert tiles([(20, 64, 512)] * 64, 2, False, False) == plans.SMALL
    assert plans.choose_parts(large, H100) == plans.choose_parts([(16, 16, 512)], H100) == 1
    assert plans.choose_parts([(1024, 1024, 4096)] * 2, H100) == 1
    assert plans.choose_parts([(512, 1024, 8192)] * 2, H100) * 32 == 128  # of Hopper's tiles, for 132 multiprocessors


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_traces_it_whole(device, dynamic):
    def doubled(a, b):
        return [2 * out for out in ck_moe.grouped_gemm([2 * each for each in a], b)]

    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(doubled, fullgraph=True, dynamic=dynamic, backend=backend)
    for rows in (5, 24):
        a, b = gemms([(rows, 24, 40), (7, 19, rows + 3)], "rc", BF16, device)
        assert_exact(compiled(a, b), [4 * each for each in reference.grouped_gemm(a, b)])


@pytest.mark.gpu
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("split_k", [1, 3])
def test_a_graph_keeps_its_list_when_host_memory_is_reused(device, plan, split_k):
    a, b = gemms(SIZES * 12, "rc", BF16, device)
    graph = torch.cuda.CUDAGraph()
    with forced(plan):
        ck_moe.grouped_gemm(a, b, split_k=split_k)
        with torch.cuda.graph(graph):
            outs = ck_moe.grouped_gemm(a, b, split_k=split_k)
        ck_moe.grouped_gemm(*gemms(SIZES[::-1], "rc", BF16, device), split_k=split_k)
    churn = [torch.full((2**power,), -1).pin_memory() for power in range(16) for _ in range(8)]
    for each in a:
        each.neg_()
    graph.replay()
    assert_exact(outs, reference.grouped_gemm(a, b))
    assert all(bits(each).eq(0xFF).all() for each in churn)


def good(*shape, dtype=BF16, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"b": [good(4, 5)]}, "b"),
        ({"a": [good(3, 4), None]}, r"a\[1\]"),
        ({"a": [good(3, 4), good(4)]}, r"a\[1\]"),
        ({"a": [good(3, 4, dtype=torch.float32)] * 2}, r"a\[0\]"),
        ({"a": [good(3, 4), good(1, 4).expand(2**31, 4)]}, r"a\[1\]"),
        ({"b": [good(4, 5), good(5, 5)]}, r"b\[1\]"),
        ({"b": [good(4, 5, dtype=FP16), good(4, 5)]}, r"b\[0\]"),
        ({"b": [good(4, 5), good(4, 5, device="meta")]}, r"b\[1\]"),
        ({"out_dtype": torch.int32}, "out_dtype"),
        ({"split_k": 0}, "split_k"),
        ({"split_k": 1.5}, "split_k"),
    ],
)
def test_bad_input_is_named(changes, name):
    with pytest.raises(ValueError, match=f"^{name} "):
        ck_moe.grouped_gemm(**{"a": [good(3, 4)] * 2, "b": [good(4, 5)] * 2} | changes)
