"""Softmax, smooth-quant and the sort under torch.compile and in CUDA graphs."""

import pytest
import torch

import ck_moe
from ck_moe.launch import INTERPRETED
from tests.kernels.layers import assert_same_bits, normal
from tests.kernels.plans import SORT_EDGES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities

EXPERTS = 8


def softmax(x, ids):
    return (ck_moe.softmax(x, dims=0), ck_moe.softmax(x.T, (0, -1), alpha=2.0))


def softmax_into(x, ids):
    in_place, blended = x * 2, x + 1
    ck_moe.softmax(in_place, out=in_place)
    ck_moe.softmax(x[:, :8], beta=0.5, out=blended[:, 8:])
    return in_place, blended


def smooth_quant(x, ids):
    return *ck_moe.smooth_quant(x, x[0]), *ck_moe.smooth_quant(x, x[:EXPERTS], ids, group=128)


def sort_slots(x, ids):
    plain, weighted = ck_moe.sort_slots(ids, EXPERTS, 4), ck_moe.sort_slots(ids, EXPERTS, 4, weights=x[:, :8])
    assert plain.weights is None
    return plain.slots, plain.live_tiles, weighted.weights, weighted.tiles[:2]


OPS = [softmax, softmax_into, smooth_quant, sort_slots]


def inputs(tokens, device):
    return normal(tokens, 16, device=device), torch.randint(0, EXPERTS, (tokens, 8), dtype=torch.int32).to(device)


def assert_all_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bits(ours.contiguous(), theirs.contiguous())


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("op", OPS)
def test_torch_compile_gives_the_eager_bits(device, op, dynamic):
    torch.compiler.reset()
    # On a CPU, Inductor would spend most of a minute in the C++ compiler.
    compiled = torch.compile(op, fullgraph=True, dynamic=dynamic, backend="aot_eager" if INTERPRETED else "inductor")
    for tokens, stance in ((20, "default"), (36, "fail_on_recompile"))[: 1 + dynamic]:
        arguments = inputs(tokens, device)
        with torch.compiler.set_stance(stance):
            assert_all_same(compiled(*arguments), op(*arguments))


def test_a_compiled_sort_of_many_slots(device):
    torch.compiler.reset()
    arguments = inputs(SORT_EDGES[-1] // 8 + 1, device)
    compiled = torch.compile(sort_slots, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_all_same(compiled(*arguments), sort_slots(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_a_cuda_graph_follows_its_inputs(device, op):
    arguments, graph = inputs(20_000, device), torch.cuda.CUDAGraph()
    op(*arguments)
    with torch.cuda.graph(graph):
        outputs = op(*arguments)
    for _ in range(2):
        for argument, fresh in zip(arguments, inputs(20_000, device), strict=True):
            argument.copy_(fresh)
        graph.replay()
        assert_all_same(outputs, op(*arguments))
