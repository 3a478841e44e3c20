import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ck_moe
from ck_moe import reference
from ck_moe.launch import FLOATS, INTERPRETED
from ck_moe.rowwise.softmax import launch_softmax
from ck_moe.rowwise.softmax_axes import Rows
from ck_moe.rowwise.softmax_plan import Cut, choose_access, plan_for
from tests.kernels.layers import assert_same_bits, examples, normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities

FP32_ERROR = 1e-5


def assert_rounded(actual, expected, size=None):
    """Each element is its twin, computed in fp32 and rounded once. `size` stands in where terms may cancel."""
    kind = torch.finfo(actual.dtype)
    size = expected.abs() if size is None else size
    bound = size * (kind.eps / 2 + FP32_ERROR) + max(kind.tiny * kind.eps, 1e-37)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert not ((actual.double() - expected).abs() > bound).any()


def logits(*shape, device, dtype=torch.bfloat16):
    return normal(*shape, device=device, dtype=dtype, std=3.0)


@pytest.fixture(
    params=[
        ((6, 1000), 1, Cut(2, 1024, 1024, 4)),
        ((6, 1000), 1, Cut(1, 256, 512, 1)),
        ((6, 1000), 1, Cut(4, 128, 128, 1, spans=3)),
        ((9, 1027), 1, Cut(1, 2048, 2048, 4)),
        ((9, 1027), 1, Cut(1, 256, 256, 1)),
        ((9, 1027), 1, Cut(1, 256, 256, 1, spans=3)),
        ((300, 24), 0, Cut(16, 64, 64, 1)),
        ((300, 24), 0, Cut(32, 32, 32, 1, spans=10)),
    ],
    ids=["held", "swept", "split", "ragged", "ragged-swept", "odd-split", "columns-swept", "columns-merged"],
)
def forced(request, device):
    """Small logits whose rows lie along the last axis, and a softmax that runs them as large ones would be."""
    shape, dim, cut = request.param

    def run(x, out=None, alpha=1.0, beta=0.0):
        out = torch.full_like(x, math.nan) if out is None else out
        rows = Rows.of(x.shape, x.stride(), out.stride(), [1])
        launch_softmax(x, out, rows, plan_for(rows, choose_access(rows, x.itemsize, True), cut), alpha, beta)
        return out

    return logits(*shape, device=device).movedim(dim, 1), run


def test_each_path_matches_the_twin_and_repeats(forced):
    x, run = forced
    before = x.clone()
    assert_rounded(run(x), reference.softmax(x))
    assert_same_bits(run(x), run(x))
    assert_same_bits(x.contiguous(), before.contiguous())


def test_each_path_runs_in_place_with_alpha_and_beta(forced):
    x, run = forced
    x.abs_()
    expected = reference.softmax(x, -1, 300.0, 0.5, x)
    assert_rounded(run(x, x, 300.0, 0.5), expected)


def test_each_path_keeps_nan_in_its_element_and_masks_minus_infinity(forced):
    x, run = forced
    x[0, ::7], x[0, -1] = math.nan, math.nan
    x[1, :-1] = -math.inf
    x[2, 1:] = math.nan
    x[3] = -math.inf
    x[4, 5] = math.inf
    y = run(x)
    assert_rounded(y, reference.softmax(x))
    assert torch.equal(y[0].isnan(), x[0].isnan())
    assert y[1].tolist() == [0] * (x.shape[1] - 1) + [1]
    assert y[2, 0] == 1
    assert y[3:5].isnan().all()


def test_each_path_takes_huge_logits(forced):
    x, run = forced
    x[0] *= 1e37
    x[1] = -3e38
    x[2] += 1000
    assert_rounded(run(x), reference.softmax(x))


def test_the_twin_agrees_with_torch():
    x = torch.randn(3, 4, 5, dtype=torch.float64)
    torch.testing.assert_close(reference.softmax(x, 1), x.softmax(1))
    both = x.transpose(0, 1).flatten(1).softmax(1).view(4, 3, 5).transpose(0, 1)
    torch.testing.assert_close(reference.softmax(x, (0, -1), 2.0, 3.0, x), 2 * both + 3 * x)


@pytest.mark.parametrize(
    ("shape", "dims", "dtype"),
    [
        ((), 0, torch.float32),
        ((5, 1), -1, torch.float16),
        ((700, 3), (-1,), torch.bfloat16),
        ((3, 50257), 1, torch.float16),
        ((5, 17001), 1, torch.bfloat16),
        ((2500, 72), 0, torch.bfloat16),
        ((1, 70000), 1, torch.float32),
        ((2, 2100, 5), [1], torch.float32),
        ((3, 4, 5, 16), (-1, 1), torch.bfloat16),
        ((3, 4, 5, 16), (0, 2), torch.bfloat16),
        ((3, 4, 5), (0, 1, 2), torch.float32),
    ],
)
def test_shapes_and_axes(device, shape, dims, dtype):
    x = logits(*shape, device=device, dtype=dtype)
    assert_rounded(ck_moe.softmax(x, dims), reference.softmax(x, dims))


@st.composite
def views(draw, shape):
    """A function that cuts a view of `shape` out of a new tensor, with any order of axes, gaps and offset."""
    order = draw(st.permutations(range(len(shape))))
    cuts = [draw(st.sampled_from([(0, 1, 0), (0, 1, 0), (0, 1, 3), (1, 1, 0), (0, 2, 0)])) for _ in shape]
    sizes = [start + size * step + gap for size, (start, step, gap) in zip(shape, cuts, strict=True)]
    slices = tuple(slice(start, start + size * step, step) for size, (start, step, _) in zip(shape, cuts, strict=True))

    def cut(**options):
        whole = logits(*(sizes[axis] for axis in order), **options).movedim(list(range(len(shape))), order)
        return whole, slices

    return cut


@examples(80 if INTERPRETED else 10)
@given(st.data())
def test_any_axes_of_any_views(device, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 12]), max_size=3))
    shape.insert(
        data.draw(st.integers(0, len(shape))),
        data.draw(st.sampled_from([4, 7, 901] if math.prod(shape) <= 24 else [4, 7])),
    )
    dims = data.draw(st.lists(st.integers(-len(shape), -1), min_size=1, unique=True))
    options = {"device": device, "dtype": data.draw(st.sampled_from(FLOATS))}
    alpha, beta = data.draw(st.sampled_from([(1.0, 0.0), (-2.5, 0.0), (3, -0.25)]))
    x_view = data.draw(views(shape))
    (source, x_slices), (target, out_slices) = x_view(**options), data.draw(st.just(x_view) | views(shape))(**options)
    x, out, untouched = source[x_slices], target[out_slices], target.clone()
    expected, size = (
        reference.softmax(x, dims, alpha, beta, out),
        reference.softmax(x, dims, abs(alpha), abs(beta), out.abs()),
    )
    assert ck_moe.softmax(x, dims, alpha, beta, out) is out
    assert_rounded(out, expected, size)
    untouched[out_slices] = out
    assert torch.equal(target, untouched)


def test_ragged_rows_leave_the_gaps_between_them(device):
    x, whole = logits(9, 1001, device=device)[:, :990], torch.full((9, 1001), 7, dtype=torch.bfloat16, device=device)
    assert_rounded(ck_moe.softmax(x, out=whole[:, :990]), reference.softmax(x))
    assert (whole[:, 990:] == 7).all()


@pytest.mark.parametrize("dim", [0, 1])
def test_expanded_input(device, dim):
    x = logits(1, 16, device=device).expand(5, 16)
    assert_rounded(ck_moe.softmax(x, dim), reference.softmax(x, dim))


def test_out_may_overlap_x_in_any_way(device):
    whole = logits(41, 512, device=device)
    expected = reference.softmax(whole[:-1])
    assert_rounded(ck_moe.softmax(whole[:-1], out=whole[1:]), expected)


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_empty_input(device, shape):
    assert ck_moe.softmax(torch.empty(shape, device=device)).shape == shape


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("x must", lambda x: {"x": x.double()}),
        ("dims", lambda x: {"dims": 2}),
        ("dims", lambda x: {"dims": (0, -3)}),
        ("dims", lambda x: {"dims": ()}),
        ("dims", lambda x: {"dims": None}),
        ("dims names an axis twice", lambda x: {"dims": (1, -1)}),
        ("alpha", lambda x: {"alpha": x}),
        ("beta", lambda x: {"beta": 1.0}),
        ("out must", lambda x: {"out": x[:1]}),
        ("out must", lambda x: {"out": x.half()}),
        ("out must", lambda x: {"out": x.to("meta")}),
        ("out is expanded", lambda x: {"out": x[:1].expand(2, 3)}),
    ],
)
def test_bad_input(device, message, arguments):
    x = torch.zeros(2, 3, device=device)
    with pytest.raises(ValueError, match=message):
        ck_moe.softmax(**{"x": x} | arguments(x))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((300, 32768), 1),
        ((300, 50257), 1),
        ((300, 151936), 1),
        ((2, 5_000_001), 1),
        ((100_000, 64), 0),
        ((3000, 8192), 0),
        ((64, 500, 1000), 1),
    ],
)
def test_large_inputs_in_place(device, shape, dims):
    x = logits(*shape, device=device)
    y = ck_moe.softmax(x, dims)
    assert_rounded(y, reference.softmax(x, dims))
    assert_same_bits(ck_moe.softmax(x, dims, out=x), y)


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [1, (0, 1)], ids=["many-rows", "one-row"])
def test_offsets_past_2_to_the_31(device, dims):
    x = torch.full((2**21 + 8, 1024), -math.inf, dtype=torch.bfloat16, device=device)
    x[-4:] = logits(4, 1024, device=device)
    expected = reference.softmax(x[-4:], dims)
    assert_rounded(ck_moe.softmax(x, dims, out=x)[-4:], expected)
