"""`grouped_gemm_persistent`, whose problem list only the kernels read."""

import pytest
import torch

import ck_moe
from ck_moe import reference
from tests.kernels.flat_cases import operand
from tests.kernels.list_cases import BF16, FP8, PLANS, assert_exact, forced

SIDE = 320
# M, N and K; then an offset, a row stride and a column stride for each of a, b and out.
PROBLEMS = [
    [130, 264, 80, 0, SIDE, 1, 0, 1, SIDE, 0, SIDE, 1],  # as `column_major` says, and aligned
    [9, 21, 37, 16, SIDE, 1, 32, 1, SIDE, 140 * SIDE + 1, SIDE, 1],  # likewise, but ragged, and out is not aligned
    [0, 8, 8, 0, SIDE, 1, 0, 1, SIDE, 0, SIDE, 1],
    [-5, -200, 8, 0, SIDE, 1, 0, 1, SIDE, 0, SIDE, 1],
    [10, 12, 0, 0, SIDE, 1, 0, 1, SIDE, 150 * SIDE, SIDE, 1],
    [16, 24, 32, 0, 1, SIDE, 0, SIDE, 1, 160 * SIDE, SIDE, 1],  # the other layouts
    [16, 24, 32, 3, SIDE, 1, 0, 1, SIDE, 180 * SIDE, SIDE, 1],  # a is not aligned
    [16, 24, 32, 0, SIDE, 1, 0, 1, SIDE, 200 * SIDE, 1, SIDE],  # out is column-major
    [16, 24, 32, 0, 0, 1, 0, 1, SIDE, 230 * SIDE, SIDE, 1],  # one row of a, repeated
]


def buffers(device, dtype=BF16):
    """`out` holds a value that no product has."""
    a, b = (operand(SIDE, SIDE, dtype=dtype, device=device, whole=True) for _ in range(2))
    return a, b, torch.full((SIDE, SIDE), 0.5, dtype=BF16, device=device)


def run(a, b, out, problems, **options):
    return ck_moe.grouped_gemm_persistent(a, b, out, problems, column_major=(False, True), **options)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(("dtype", "split_k"), [(BF16, 1), (BF16, 2), (FP8, 1)], ids=str)
def test_any_list_is_exact_and_nothing_else_is_written(device, plan, dtype, split_k):
    problems = torch.tensor(PROBLEMS if split_k == 1 else PROBLEMS[1:], device=device)
    arguments = *buffers(device, dtype), problems
    expected = reference.grouped_gemm_persistent(*arguments)
    with forced(plan):
        assert run(*arguments, split_k=split_k) is arguments[2]
    assert_exact([arguments[2]], [expected])


@pytest.mark.parametrize("plan", [PLANS[0], PLANS[-1]])
@pytest.mark.parametrize("live", [[], [0, 127, 128, 383], [256], [300, 301]], ids=str)
def test_work_is_found_among_many_empty_groups(device, plan, live):
    rows = [[3 * (i in live), 8, 8, 8 * i, SIDE, 1, 0, 1, SIDE, 24 * i, 8, 1] for i in range(384)]
    arguments = *buffers(device), torch.tensor(rows, device=device)
    expected = reference.grouped_gemm_persistent(*arguments)
    with forced(plan):
        assert_exact([run(*arguments)], [expected])


@pytest.mark.parametrize("plan", [PLANS[0], PLANS[-1]])
@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_other_layouts_can_be_the_fast_ones(device, plan, dtype):
    arguments = *buffers(device, dtype), torch.tensor([PROBLEMS[1], [48, 32, 37, *PROBLEMS[5][3:]]], device=device)
    expected = reference.grouped_gemm_persistent(*arguments)
    with forced(plan):
        assert_exact([ck_moe.grouped_gemm_persistent(*arguments, column_major=(True, False))], [expected])


def test_an_empty_list_writes_nothing(device):
    out = run(*buffers(device), torch.zeros(0, 12, dtype=torch.int64, device=device))
    assert out.eq(0.5).all()


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_traces_it_whole(device, dynamic):
    def doubled(a, b, out, problems):
        return 2 * run(a, b, out, problems + 0, expected_shape=(16, 24))

    backend = "inductor" if device.type == "cuda" else "aot_eager"
    arguments = *buffers(device), torch.tensor(PROBLEMS[4:7], device=device)
    expected = reference.grouped_gemm_persistent(*arguments)
    result = torch.compile(doubled, fullgraph=True, dynamic=dynamic, backend=backend)(*arguments)
    assert_exact([result, arguments[2]], [2 * expected, expected])


@pytest.mark.gpu
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("split_k", [1, 2])
def test_a_graph_follows_its_list(device, plan, split_k):
    a, b, out = buffers(device)
    first = torch.tensor(PROBLEMS, device=device)
    problems, graph = first.clone(), torch.cuda.CUDAGraph()
    with forced(plan):
        run(a, b, out, problems, split_k=split_k)
        with torch.cuda.graph(graph):
            run(a, b, out, problems, split_k=split_k)
    for _ in range(10):
        problems.copy_(first[torch.randperm(len(first))])
        problems[:, :3] = problems[:, :3] * torch.rand(len(first), 3, device=device)
        expected = reference.grouped_gemm_persistent(a, b, out.fill_(0.5), problems)
        graph.replay()
        assert_exact([out], [expected])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("a", torch.zeros(8)),
        ("a", torch.zeros(8, 8, dtype=BF16).T),
        ("b", torch.zeros(8, dtype=torch.float16)),
        ("b", torch.zeros(8, dtype=BF16, device="meta")),
        ("out", torch.zeros(8, dtype=torch.int32)),
        ("out", torch.zeros(8)[::2]),
        ("problems", PROBLEMS),
        ("problems", torch.tensor(PROBLEMS, dtype=torch.int32)),
        ("problems", torch.tensor(PROBLEMS)[:, :11]),
        ("problems", torch.tensor(PROBLEMS, device="meta")),
        ("column_major", (True,)),
        ("expected_shape", (1, 2, 3)),
        ("split_k", None),
    ],
)
def test_bad_input_is_named(name, value):
    arguments = dict(zip(("a", "b", "out"), buffers("cpu"), strict=True), problems=torch.tensor(PROBLEMS))
    with pytest.raises(ValueError, match=f"^{name} "):
        ck_moe.grouped_gemm_persistent(**arguments | {name: value})
