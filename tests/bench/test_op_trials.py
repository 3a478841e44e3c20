"""Each op's two sides on tiny shapes, and what becomes of a side that fails."""

import weakref

import pytest
import torch

from vllm_ck_moe.bench.ops import measure
from vllm_ck_moe.bench.ops.results import OpCell
from vllm_ck_moe.bench.ops.shapes import Batched, Flatmm, Gemms, Rows, SmoothQuant, Softmax, Sort
from vllm_ck_moe.bench.ops.trial import Contender, Copies, Sample, Trial

ROWS = Rows(3, 2, 9, empty=1)
SIZES = [(3, 64, 128), (20, 128, 64)]


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("flatmm-contiguous", Flatmm(ROWS, 256, 256)),
        ("flatmm-contiguous", Flatmm(ROWS, 64, 64, "bf16")),
        ("flatmm-masked", Flatmm(ROWS, 256, 256, masked=True)),
        ("flatmm-masked", Flatmm(ROWS, 64, 64, "bf16", masked=True)),
        ("flatmm-list", Gemms("two", "", SIZES)),
        ("batched", Batched(ROWS, 16, 256, 128, "fp8")),
        ("batched", Batched(ROWS, 16, 64, 64, "bf16")),
        ("grouped-gemm", Gemms("two", "", SIZES, layout="cr")),
        ("grouped-gemm", Gemms("two", "", SIZES, "fp8")),
        ("grouped-gemm", Gemms("two", "", SIZES, persistent=True)),
        ("softmax", Softmax((30, 4), "bf16", (0,))),
        ("softmax", Softmax((3, 4, 5, 6), "fp32", (1, 3))),
        ("sort", Sort(20, 2, 8, 4)),
        ("smooth-quant", SmoothQuant(5, 256)),
        ("smooth-quant", SmoothQuant(5, 256, 4, 2)),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_both_sides_give_the_expected_answer(device, op, shape):
    trial = measure.new_trial(op, shape, device)
    for side in ("ours",) if shape.needs_vllm else ("ours", "peer"):  # vLLM's kernels need a GPU.
        assert trial.error(side, getattr(trial, side).new_call()()).within(trial.bound_of(side)), side


def test_the_floor_counts_only_live_rows_and_groups():
    few = OpCell.of("flatmm-masked", Flatmm(Rows(8, 4, 4, empty=3), 1024, 512))
    assert few.floor_us == pytest.approx((5 * 1024 * 512 + 20 * 512 + 20 * 1024 * 2) / 3.1e6)
    for dtype, rate in (("fp8", 1500e6), ("bf16", 790e6)):
        many = OpCell.of("flatmm-masked", Flatmm(Rows(2, 8192, 8192), 4096, 4096, dtype))
        assert many.floor_us == pytest.approx(2 * 2 * 8192 * 4096 * 4096 / rate)


def test_two_sides_share_each_copy():
    copies = Copies(torch.ones(2))
    ours, peer = (copies.given_to(torch.Tensor.data_ptr) for _ in range(2))
    addresses = [ours()(), ours()()]
    assert [peer()(), peer()()] == addresses != addresses[::-1]


def test_the_sample_holds_only_live_rows():
    sample = Sample.of(torch.tensor([0, 2, 0, 1, 0]))
    assert (sample.groups.tolist(), sample.rows.tolist()) == ([1, 1, 3], [0, 1, 0])


@pytest.fixture
def prepare(monkeypatch):
    """Prepares a trial of doubling, whose graphs are run and not captured."""

    class Eager:
        def __init__(self, call_all, calls, error, pool):
            self.error = error(call_all())

    def run(ours, peer, shape):
        copies = Copies(x := torch.ones(2, 2))
        sides = (Contender(copies.given_to(side), lambda output: output) for side in (ours, peer))
        trial = Trial(*sides, 2 * x.double())
        monkeypatch.setattr(measure, "new_trial", lambda *_: trial)
        return measure.Capturer().prepare("softmax", shape, x.device)

    monkeypatch.setattr(measure, "Graph", Eager)
    monkeypatch.setattr("torch.cuda.graph_pool_handle", object)
    return run


def double(x):
    return 2 * x


@pytest.mark.parametrize(
    ("ours", "peer", "timed", "failure"),
    [
        (double, lambda x: 1 / 0, "ours", "peer failed: ZeroDivisionError"),
        (lambda x: 2.02 * x, lambda x: 2.02 * x, "peer", "ours has relative error 0.01"),
        (lambda x: x * torch.nan, double, "peer", "ours has relative error nan"),
    ],
)
def test_a_side_that_fails_leaves_the_other_to_be_timed(prepare, ours, peer, timed, failure):
    cell, graphs = prepare(ours, peer, Softmax((2, 2), "fp32"))
    assert list(graphs) == [timed]
    assert cell.failure.startswith(failure)


@pytest.mark.parametrize(("moved_bytes", "copies", "calls"), [(8, 32, 32), (80_000_000, 3, 6), (800_000_000, 1, 4)])
def test_inputs_and_outputs_rotate(prepare, moved_bytes, copies, calls):
    inputs, outputs, alive = [], [], []

    def ours(x):
        inputs.append(x.data_ptr())
        outputs.append(weakref.ref(out := double(x)))
        alive.append(sum(output() is not None for output in outputs))
        return out

    cell, _ = prepare(ours, double, Softmax((moved_bytes // 8,), "fp32"))
    assert (cell.failure, len(set(inputs)), max(alive), len(inputs)) == (None, copies, copies, calls)
