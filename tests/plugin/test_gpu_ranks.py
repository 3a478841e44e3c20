"""Each rank's layer in turn, summed, against float64. All but the graph runs in the interpreter too."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1.worker.workspace import current_workspace_manager

import ck_moe
from ck_moe import Activation, Routing, reference
from tests.conftest import HAS_GPU
from tests.plugin.bare_layer import DEVICE, TOP_K, as_rank, build, call, process, quant_config, seeded
from tests.plugin.processes import RANKS
from tests.plugin.quantizers import Fp8
from tests.plugin.ranks import MAX_TOKENS, as_dispatching_rank, assert_close, place_experts, total, uneven_inputs
from tests.plugin.run_engine import KERNELS

EXPERTS, HIDDEN, INTERMEDIATE = 4, 256, 256 if HAS_GPU else 128
TOKENS = MAX_TOKENS if HAS_GPU else 8
# The first two experts have a second copy, as vLLM loads them.
REPLICATED = [*range(EXPERTS), 0, 1]


def _tensor_parallel(monkeypatch, rank):
    as_rank(monkeypatch, tp_size=RANKS, tp_rank=rank)


def _expert_parallel(monkeypatch, rank):
    as_rank(monkeypatch, use_ep=True, ep_size=RANKS, ep_rank=rank)


def _low_latency(monkeypatch, rank):
    as_dispatching_rank(monkeypatch, "deepep_low_latency", rank)


# How a rank is set up, the call that it must make, whether it has redundant experts, and the weights' format.
LAYOUTS = {
    "tp": (_tensor_parallel, "fused_moe", False, "bf16"),
    "ep": (_expert_parallel, "fused_moe", False, "bf16"),
    "ep-redundant": (_expert_parallel, "fused_experts", True, "bf16"),
    "batched": (_low_latency, "batched_experts", False, "bf16"),
    "batched-fp8": (_low_latency, "batched_experts", False, "fp8"),
    "batched-fp8-redundant": (_low_latency, "batched_experts", True, "fp8"),
}


@functools.cache
def _checkpoint(format):
    """The named tensors, and the two stacks that they stand for."""
    named, exact = [], []
    for index in range(3 * EXPERTS):
        expert, part = divmod(index, 3)
        rows, depth = (HIDDEN, INTERMEDIATE) if part == 2 else (INTERMEDIATE, HIDDEN)
        matrix = (uneven_inputs(rows, depth, 1, seed=100 + 3 * index)[0] * depth**-0.5).cpu()
        tensors, values = Fp8()(matrix.float()) if format == "fp8" else ({"weight": matrix}, matrix)
        named += [(f"{expert}.{('gate', 'up', 'down')[part]}_proj.{key}", each) for key, each in tensors.items()]
        exact.append(values.to(DEVICE, torch.float64))
    gate, up, down = (torch.stack(exact[part::3]) for part in range(3))
    return named, torch.cat([gate, up], dim=1), down


@pytest.fixture(params=LAYOUTS)
def ranks(request, config, monkeypatch):
    become_rank, kernel, redundant, format = LAYOUTS[request.param]
    config.scheduler_config.max_num_batched_tokens = MAX_TOKENS
    named, w13, w2 = _checkpoint(format)
    options = {"quant_config": quant_config(Fp8().config)} if format == "fp8" else {}
    options |= {"enable_eplb": True, "num_redundant_experts": len(REPLICATED) - EXPERTS} if redundant else {}
    layers, loads = [], []
    for rank in range(RANKS):
        become_rank(monkeypatch, rank)
        runner = build(experts=EXPERTS, hidden=HIDDEN, intermediate=INTERMEDIATE, **options)
        assert list(runner.routed_experts.load_weights(named))
        process(runner)
        layers.append(functools.partial(call, runner))
        loads += [place_experts(runner, REPLICATED)] if redundant else []

    def check(output, x, logits):
        routes = reference.route(logits, Routing(TOP_K))
        assert_close(output, lambda: reference.fused_experts(x, w13, w2, Activation(), *routes), format)

    return SimpleNamespace(layers=layers, loads=loads, kernel=kernel, in_fp8=format == "fp8", check=check)


def test_the_ranks_sum_to_the_reference(ranks):
    x, logits = uneven_inputs(TOKENS, HIDDEN, EXPERTS)
    spies = {name: mock.Mock(wraps=getattr(ck_moe, name)) for name in KERNELS}
    with mock.patch.multiple(ck_moe, **spies):
        output = total(ranks.layers, x, logits)
    assert {name: spy.call_count for name, spy in spies.items() if spy.called} == {ranks.kernel: RANKS}
    assert spies[ranks.kernel].call_args.args[0].dtype == (torch.float8_e4m3fn if ranks.in_fp8 else torch.bfloat16)
    ranks.check(output, x, logits)
    assert all(load.all() for load in ranks.loads)  # both copies of an expert got tokens


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_routing(ranks):
    x, logits = uneven_inputs(TOKENS, HIDDEN, EXPERTS)
    padding = torch.zeros(TOKENS, dtype=torch.bool, device=DEVICE)
    total(ranks.layers, x, logits, padding)
    current_workspace_manager().lock()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = total(ranks.layers, x, logits, padding)

    # Other tokens and experts; then every token for the first two experts, which leaves the others with none.
    for seed, crowding in ((10, 0), (20, 20)):
        x.copy_(uneven_inputs(TOKENS, HIDDEN, EXPERTS, seed)[0])
        logits.copy_(seeded(seed, TOKENS, EXPERTS, dtype=torch.float32))
        logits[:, :TOP_K] += crowding
        padding[-1], x[-1], logits[-1] = True, torch.nan, torch.nan
        graph.replay()
        ranks.check(output[:-1], x[:-1], logits[:-1])
        assert torch.equal(output[:-1], total(ranks.layers, x, logits, padding)[:-1])
