"""`flatmm_list` against `reference.flatmm`, group by group."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ck_moe
from ck_moe import reference
from ck_moe.launch import describe, recording
from ck_moe.lists import plans
from tests.kernels.flat_cases import DTYPES, Flat
from tests.kernels.layers import assert_accurate, examples
from tests.kernels.list_cases import BF16, FP8, assert_exact

SIZES = [(70, 136, 272), (3, 37, 45), (0, 32, 64), (1, 1, 129)]


class Groups:
    """`options` are `Flat.random`'s: one dict for each group."""

    def __init__(self, device, dtype, sizes, options):
        flats = [
            Flat.random(device, dtype, [m], n=n, k=k, rows=m, **own)
            for (m, n, k), own in zip(sizes, options, strict=True)
        ]
        self.a = [flat.a[0] for flat in flats]
        self.weights = [ck_moe.shuffle_weights(flat.w, **flat.of_weights) for flat in flats]
        inputs = [{name: each[0] for name, each in (flat.of_weights | flat.of_rows).items()} for flat in flats]
        self.by_row = {name: [own.get(name) for own in inputs] for name in ("a_scales", "multiply", "add")}
        self.expected = [reference.flatmm(flat.a[0], flat.w[0], **own) for flat, own in zip(flats, inputs, strict=True)]

    def run(self, **options):
        return ck_moe.flatmm_list(self.a, self.weights, **self.by_row, **options)


@pytest.mark.parametrize(
    ("dtype", "scales", "extras"),
    [
        ("bf16", None, False),
        ("bf16", "lines", True),
        ("fp16", "tensor", False),
        ("fp8", None, False),
        ("fp8", "blocks", True),
        ("int8", "blocks", False),
        ("int8", "lines", True),
    ],
)
def test_exact_on_small_integers(device, dtype, scales, extras):
    groups = Groups(device, DTYPES[dtype], SIZES, [{"scales": scales, "extras": extras, "whole": True}] * len(SIZES))
    outs = groups.run()
    assert {out.dtype for out in outs} == {torch.float16 if dtype == "fp16" else BF16}
    assert_exact(outs, groups.expected)


@pytest.mark.parametrize(("dtype", "scales"), [("bf16", "lines"), ("fp8", "blocks"), ("int8", "blocks")])
def test_exact_on_groups_that_take_the_large_tiles(device, dtype, scales):
    sizes = [(120 * describe(device).processors // 2, 250, 272), (128, 120, 130)]
    assert plans.choose_portable_tiles(sizes, describe(device), 1) == plans.LARGE
    groups = Groups(device, DTYPES[dtype], sizes, [{"scales": scales, "extras": True, "whole": True}] * 2)
    assert_exact(groups.run(), groups.expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_accurate_on_random_values(device, dtype):
    result = BF16 if dtype == "fp8" else torch.float32  # within a panel, fp8 sums are coarser than fp32
    groups = Groups(device, DTYPES[dtype], SIZES[:2], [{"scales": "lines", "extras": True}] * 2)
    for out, expected in zip(groups.run(out_dtype=result), groups.expected, strict=True):
        assert out.dtype == result
        assert_accurate(out, expected)


options = st.sampled_from([{"whole": True}, {"whole": True, "scales": "lines", "extras": True}])


@examples(8)
@given(
    st.lists(st.tuples(st.integers(0, 70), st.integers(1, 70), st.integers(1, 140), options), min_size=1, max_size=3)
)
def test_any_sizes_strides_and_mix_of_optional_inputs(device, drawn):
    groups = Groups(device, BF16, [each[:3] for each in drawn], [each[3] for each in drawn])
    groups.a[0] = groups.a[0].T.contiguous().T
    groups.by_row["add"] = [None if each is None else each.T.contiguous().T for each in groups.by_row["add"]]
    assert_exact(groups.run(), groups.expected)


def test_groups_with_the_same_inputs_share_one_launch(device):
    groups = Groups(device, FP8, [(3, 37, 48), (70, 5, 272)], [{"scales": "lines"}] * 2)
    with recording(describe(device)) as launches:
        groups.run()
    assert [each.kernel.__name__ for each in launches] == ["_upload_kernel", "flatmm_list_kernel"]
    assert ck_moe.flatmm_list([], []) == []


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_traces_it_whole(device, dynamic):
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    for own in ({"whole": True}, {"whole": True, "scales": "lines", "extras": True}):
        groups = Groups(device, BF16, [(5, 40, 48), (3, 37, 45)], [{"whole": True}, own])
        assert_exact(torch.compile(groups.run, fullgraph=True, dynamic=dynamic, backend=backend)(), groups.expected)


@pytest.mark.gpu
def test_a_graph_reads_new_inputs(device):
    groups = Groups(device, BF16, SIZES * 10, [{"whole": True}] * 10 * len(SIZES))
    groups.run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = groups.run()
    for each in groups.a:
        each.neg_()
    graph.replay()
    assert_exact(outs, [-each for each in groups.expected])


def test_bad_input_is_named(device):
    groups = Groups(device, BF16, SIZES[:2], [{}] * 2)
    (a, other), (weights, other_weights) = groups.a, groups.weights
    two_groups = ck_moe.shuffle_weights(other.new_zeros(2, 37, 45))
    for changes, name in [
        ({"weights": [weights]}, "weights"),
        ({"weights": weights}, "weights"),
        ({"weights": [weights, other]}, r"weights\[1\]"),
        ({"weights": [weights, two_groups]}, r"weights\[1\]"),
        ({"a": [a, other[0]]}, r"a\[1\]"),
        ({"a": [a, other.half()]}, r"a\[1\]"),
        ({"a": [other, other]}, r"a\[0\]"),
        ({"a_scales": [None]}, "a_scales"),
        ({"multiply": [None, other]}, r"multiply\[1\]"),
        ({"add": [a, None]}, r"add\[0\]"),
        ({"out_dtype": torch.int8}, "out_dtype"),
    ]:
        with pytest.raises(ValueError, match=f"^{name} "):
            ck_moe.flatmm_list(**{"a": [a, other], "weights": [weights, other_weights]} | changes)
