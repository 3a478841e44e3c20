"""After its first call a layer needs no new kernel and no more workspace. Launches are recorded, not run."""

import functools

import pytest
import torch
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.v1.worker.workspace import current_workspace_manager

from ck_moe import launch
from tests.kernels.offline import H100
from tests.plugin.bare_layer import LoadedLayer, build, call, inputs, process, quant_config, use_the_workspace
from tests.plugin.checkpoints import CASES
from tests.plugin.processes import RANKS
from tests.plugin.ranks import as_dispatching_rank
from tests.plugin.test_gate import make_gate
from vllm_ck_moe import hooks, warmup

MAX_TOKENS = 2048
_TOKEN_COUNTS = (*range(1, 70), 127, 128, 129, 255, 256, 257, 511, 512, 513, 1023, 1024, 1025, MAX_TOKENS - 1)


@pytest.fixture
def launches(config, monkeypatch):
    config.scheduler_config.max_num_batched_tokens = MAX_TOKENS
    monkeypatch.setattr(warmup, "_warmed", set())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    use_the_workspace(monkeypatch)
    with launch.recording(H100) as recorded:
        yield recorded


def _served_layer(captured=False, **options):
    layer = LoadedLayer.of(build(**options))
    layer.runner.router.set_capture_fn(len if captured else None)
    hooks.review(layer.runner)
    return layer


def _compilations(launches):
    """What Triton specialises on, given that integer arguments are not specialised."""
    return {
        (entry.kernel.fn, str(entry.options), *(_specialisation(argument) for argument in entry.args))
        for entry in launches
    }


def _specialisation(argument):
    if hasattr(argument, "block_shape"):  # a TMA descriptor
        return str((argument.base.dtype, argument.block_shape))
    if isinstance(argument, tuple):
        return tuple(map(_specialisation, argument))
    return int if isinstance(argument, int) else str(getattr(argument, "dtype", argument))


def _workspace_bytes():
    return current_workspace_manager()._current_workspaces[0].numel()


def _assert_prepared_by_the_first_call(launches, runner, hidden, first=MAX_TOKENS, later=_TOKEN_COUNTS):
    call(runner, *inputs(first, hidden))
    compiled = _compilations(launches)
    current_workspace_manager().lock()
    launches.clear()
    for tokens in later:
        call(runner, *inputs(tokens, hidden))
    assert launches
    assert _compilations(launches) <= compiled


@pytest.mark.parametrize("captured", [False, True], ids=["fused", "ids-captured"])
def test_the_profiling_run_prepares_every_token_count(launches, captured):
    _assert_prepared_by_the_first_call(launches, _served_layer(captured).runner, 64)


def test_it_does_so_for_the_gate(launches):
    _assert_prepared_by_the_first_call(launches, _served_layer(gate=make_gate()).runner, 64)
    assert sum(entry.kernel.fn.__name__ == "_gate_kernel" for entry in launches) == 16


@pytest.mark.parametrize("captured", [False, True], ids=["fused", "ids-captured"])
@pytest.mark.parametrize("name", ["fp8-block", "int8", "awq", "mxfp4"])
def test_it_does_so_for_quantized_layers(launches, name, captured):
    runner = build(hidden=256, intermediate=128, quant_config=quant_config(CASES[name].quantizer.config))
    process(runner)
    runner.router.set_capture_fn(len if captured else None)
    hooks.review(runner)
    _assert_prepared_by_the_first_call(launches, runner, 256)


@pytest.mark.parametrize("name", ["bf16", "fp8-block", "awq"])
def test_it_does_so_for_batched_experts(launches, config, monkeypatch, name):
    config.scheduler_config.max_num_batched_tokens = 256
    as_dispatching_rank(monkeypatch, "deepep_low_latency", 0)
    settings = quant_config(CASES[name].quantizer.config) if name in CASES else None
    runner = build(experts=2, hidden=256, intermediate=128, quant_config=settings)
    process(runner)
    monkeypatch.setattr(runner.router, "_compute_routing", _to_the_first_experts)
    hooks.review(runner)
    _assert_prepared_by_the_first_call(launches, runner, 256, first=1, later=[2**power for power in range(9)])


def test_a_rank_that_got_nothing_at_first_is_ready_for_every_ranks_tokens(launches, monkeypatch):
    as_dispatching_rank(monkeypatch, "deepep_high_throughput", 1)
    runner = _served_layer(hidden=256).runner
    monkeypatch.setattr(runner.router, "_compute_routing", _to_the_first_experts)

    def to_this_rank():
        monkeypatch.setattr(runner.router, "_compute_routing", functools.partial(_to_the_first_experts, first=4))
        yield from (1, 100, RANKS * MAX_TOKENS)

    _assert_prepared_by_the_first_call(launches, runner, 256, later=to_this_rank())


def _to_the_first_experts(x, *_, first=0, **__):
    """In place of a router, whose recorded launch would leave the ids unwritten."""
    return x.new_ones(len(x), 2, dtype=torch.float32), torch.arange(first, first + 2, device=x.device).repeat(len(x), 1)


def test_layers_that_are_alike_warm_up_once(launches):
    counts = []
    for options in ({}, {}, {"activation": "gelu"}):
        launches.clear()
        _served_layer(**options)(*inputs(1))
        counts.append(len(launches))
    assert counts[0] == counts[2] > counts[1]


@pytest.mark.parametrize("captured", [False, True], ids=["fused", "ids-captured"])
def test_the_workspace_is_no_larger_than_stocks(launches, captured):
    layer = _served_layer(captured, hidden=1024, intermediate=512, top_k=8)
    layer(*inputs(MAX_TOKENS, hidden=1024))
    shapes = TritonExperts.workspace_shapes(
        TritonExperts, MAX_TOKENS, 1024, 1024, 8, 8, 8, None, layer.runner.activation
    )
    assert _workspace_bytes() <= sum(2 * torch.Size(shape).numel() for shape in shapes[:2])
