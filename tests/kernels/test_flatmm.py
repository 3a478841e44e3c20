"""The contiguous and masked flatmm against their twins."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ck_moe
from ck_moe import reference
from ck_moe.launch import describe
from tests.kernels.flat_cases import DTYPES, FORMS, FP8, PIPELINES, Flat, forced, plan_for
from tests.kernels.layers import assert_accurate, assert_same_bits, examples

COUNTS = [0, 1, 17, 65, 0, 256, 129, 33]
each_form = pytest.mark.parametrize("form", FORMS)
each_pipeline = pytest.mark.parametrize("pipeline", PIPELINES)


@each_pipeline
@pytest.mark.parametrize(
    ("form", "dtype", "scales", "extras"),
    [
        ("masked", "bf16", None, False),
        ("contiguous", "fp16", "lines", True),
        ("masked", "fp8", "blocks", True),
        ("contiguous", "fp8", "blocks", False),
        ("contiguous", "fp8", "tensor", False),
        ("masked", "int8", "lines", True),
        ("contiguous", "int8", None, False),
    ],
)
def test_results_match_and_dead_rows_harm_nothing(device, pipeline, form, dtype, scales, extras):
    flat = Flat.random(device, DTYPES[dtype], COUNTS, n=200, k=272, rows=256, scales=scales, extras=extras)
    out = flat.with_dead_rows_poisoned().run(form, plan_for(pipeline, flat.a.dtype))
    assert_accurate(out, flat.expected())


@given(st.data())
@examples(12)
def test_any_sizes_with_the_librarys_own_plans(device, data):
    dtype = data.draw(st.sampled_from(list(DTYPES.values())))
    scales = data.draw(st.sampled_from([None, "lines", "tensor", *(["blocks"] if dtype.itemsize == 1 else [])]))
    rows, n = data.draw(st.integers(1, 150)), data.draw(st.integers(1, 200))
    k = data.draw(st.integers(1, 19)) * data.draw(st.sampled_from([16, 16, 13, 1]))  # Hopper's kernels need 16 bytes
    counts = [rows, *data.draw(st.lists(st.integers(0, rows), max_size=3))]
    flat = Flat.random(device, dtype, counts, n, k, rows, scales, data.draw(st.booleans()), whole=True)
    options = {"expected_rows": data.draw(st.sampled_from([None, 0, 3, 40, 10**6]))}
    out_dtype = data.draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
    out = flat.run(data.draw(st.sampled_from(FORMS)), out_dtype=out_dtype, **options)
    assert torch.equal(out, flat.expected().to(out_dtype))


@each_pipeline
def test_ids_need_no_order_or_alignment(device, pipeline):
    flat = Flat.random(device, FP8, [0] * 3, n=200, k=272, rows=100, scales="blocks")
    runs = torch.tensor([[2, 5], [0, 130], [-1, 3], [0, 1], [7, 2], [1, 1], [2, 1], [1, 90], [-5, 60], [2, 7]])
    ids = runs[:, 0].repeat_interleave(runs[:, 1]).to(device)
    assert_accurate(flat.run("contiguous", plan_for(pipeline, FP8), ids), flat.expected(ids))


@each_pipeline
def test_counts_out_of_range_stay_in_their_group(device, pipeline):
    flat = Flat.random(device, torch.bfloat16, [1000, -4, 2], n=200, k=272, rows=40)
    assert_accurate(flat.run("masked", plan_for(pipeline, torch.bfloat16)), flat.expected())


@each_form
@each_pipeline
def test_all_groups_may_be_empty(device, form, pipeline):
    flat = Flat.random(device, torch.bfloat16, [0, 0], n=200, k=272)
    assert len(flat.run(form, plan_for(pipeline, torch.bfloat16))) == 0


@each_form
def test_no_rows(device, form):
    assert Flat.random(device, FP8, [0, 0], rows=0).caller(form)().shape == (2, 0, 160)


def test_strides_do_not_matter_and_out_may_be_the_added_input(device):
    flat = Flat.random(device, torch.bfloat16, [20], rows=20, scales="lines", extras=True)
    expected = flat.run("masked")
    flat.a, flat.w = flat.a.mT.contiguous().mT, flat.w.mT.contiguous().mT
    flat.of_rows["multiply"] = flat.of_rows["multiply"].mT.contiguous().mT
    assert_same_bits(flat.caller("masked")(out=flat.of_rows["add"])[0], expected)


@pytest.mark.parametrize(("dtype", "result"), [("fp16", torch.float16), ("int8", torch.bfloat16)])
def test_one_matrix_needs_no_group_axis(device, dtype, result):
    flat = Flat.random(device, DTYPES[dtype], [5], rows=5, scales="lines", extras=True)
    of_weights = {name: each[0] for name, each in flat.of_weights.items()}
    out = ck_moe.flatmm_masked(flat.a, ck_moe.shuffle_weights(flat.w[0], **of_weights), flat.counts, **flat.of_rows)
    assert out.dtype == result
    assert_accurate(out, reference.flatmm_masked(flat.a, flat.w, flat.counts, **flat.of_weights, **flat.of_rows))


@each_form
def test_torch_compile_traces_it_whole(device, form):
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    for rows in (24, 40):
        flat = Flat.random(device, FP8, [rows] * 2, rows=rows, scales="blocks", extras=True)
        call = flat.caller(form)
        compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=backend)
        assert_same_bits(compiled(expected_rows=16), call(expected_rows=16))


@pytest.mark.gpu
@each_form
@each_pipeline
def test_a_graph_follows_its_counts(device, form, pipeline):
    flat = Flat.random(device, FP8, COUNTS, n=200, k=272, rows=256, scales="blocks")
    ids, staged = flat.ids, (flat.counts.clone(), flat.ids)
    call, graph = flat.caller(form, ids), torch.cuda.CUDAGraph()
    with forced(plan_for(pipeline, FP8)):
        call()
        with torch.cuda.graph(graph):
            flat.counts.copy_(staged[0])
            ids.copy_(staged[1])
            out = call()
    for _ in range(5):
        counts = torch.randint(-60, 257, (len(COUNTS),), device=device).clamp(min=0)
        staged[0].copy_(counts)
        staged[1].copy_(reference.masked_ids(counts, 256).flatten())
        out.fill_(torch.nan)
        graph.replay()
        assert_accurate(out.flatten(0, 1)[ids >= 0], flat.expected())


@pytest.mark.gpu
@each_form
@pytest.mark.parametrize("dtype", ["bf16", "fp8", "int8"])
@pytest.mark.parametrize(("groups", "rows", "most"), [(3, 128, 9), (96, 128, 40), (12, 256, 256), (4, 4096, 4096)])
def test_real_sizes_are_exact_on_whole_numbers(device, form, dtype, groups, rows, most):
    counts, scales = torch.randint(most + 1, (groups,)).tolist(), None if dtype == "bf16" else "blocks"
    flat = Flat.random(device, DTYPES[dtype], counts, 3072, 1024, rows, scales, whole=True)
    expected = flat.expected().bfloat16()
    for hint in (most // 2, most // 2, None):
        assert torch.equal(flat.run(form, expected_rows=hint), expected)


@pytest.mark.gpu
def test_offsets_past_2_to_the_31(device):
    """The kernels run in turn, since each needs 13 GB."""
    small = Flat.random(device, FP8, [128], n=2048, k=2048, whole=True)
    groups, rows = 2, 2**20 + 128
    a, w = small.a.new_empty(groups, rows, 2048), torch.cat([small.w] * groups)
    a[-1, :128] = small.a[0]
    large = Flat(a, w, small.counts.new_tensor([0, 128]), {}, {})
    pipelines = ["portable", *["hopper", "thin"] * describe(device).is_hopper]
    for form, pipeline in itertools.product(FORMS, pipelines):
        out = a.new_empty(a.shape, dtype=torch.bfloat16)
        out[-1, :128] = torch.nan
        with forced(plan_for(pipeline, FP8)):
            assert torch.equal(large.caller(form)(out=out)[-1, :128], small.expected().bfloat16())
        del out
