"""Layers behind vLLM's own prepare and finalize classes, with a stand-in for each library's buffer."""

from unittest import mock

import pytest
import torch
from vllm.forward_context import DPMetadata, get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize

import ck_moe
from ck_moe import Routing, reference
from tests.plugin.all_to_all import BATCHED, HIDDEN_SIZES, TOKEN_MAJOR
from tests.plugin.bare_layer import (
    DEVICE,
    HIDDEN,
    LoadedLayer,
    assert_as_promised,
    build,
    inputs,
    load_matrices,
    process,
    random_weights,
    router_options,
)
from tests.plugin.cases import ROUTERS
from tests.plugin.processes import RANKS
from tests.plugin.ranks import MAX_TOKENS, as_dispatching_rank, total
from vllm_ck_moe.report import describe_layer

EXPERTS = 4


@pytest.fixture
def ranks(config, monkeypatch):
    """Builds each rank's layer from the same whole weights."""
    config.scheduler_config.max_num_batched_tokens = MAX_TOKENS

    def build_ranks(backend, experts=EXPERTS, **options):
        plain, layers = random_weights(build(experts=experts)), []
        for rank in range(RANKS):
            as_dispatching_rank(monkeypatch, backend, rank)
            runner = build(experts=experts, **options)
            for name in plain:  # as fresh memory may be
                getattr(runner.routed_experts, name).data.fill_(torch.nan)
            load_matrices(runner, plain, range(experts))
            process(runner)
            layers.append(LoadedLayer(runner, plain))
        return layers

    return build_ranks


def _kernel(layer):
    return layer.runner.routed_experts.quant_method.moe_kernel


@pytest.mark.parametrize("backend", BATCHED + TOKEN_MAJOR)
def test_routed_and_shared_experts_with_a_padding_row(ranks, backend):
    layers, (x, logits) = ranks(backend, shared_experts=torch.nn.Tanh()), inputs(5, experts=EXPERTS)
    expected = layers[0].expected(x, logits) + RANKS * x.tanh()
    x[-1], logits[-1] = torch.nan, torch.nan
    output = total(layers, x, logits, torch.arange(5, device=DEVICE) == 4)
    assert_as_promised(output[:-1], expected[:-1])
    assert ("batched by expert, dispatched in bfloat16" in describe_layer(layers[0].runner).detail) == (
        backend in BATCHED
    )
    widened = backend.startswith(("deepep", "nixl"))
    assert layers[0].runner.moe_config.hidden_dim == (HIDDEN_SIZES[0] if widened else HIDDEN)


@pytest.mark.parametrize("backend", ["mooncake_ep", "flashinfer_nvlink_two_sided"])
def test_a_weight_on_the_input_is_applied_once(ranks, backend):
    layers = ranks(backend, top_k=1, renormalize=False, apply_router_weight_on_input=True)
    x, logits = inputs(4, experts=EXPERTS)
    routes = reference.route(logits, Routing(1, renormalize=False))
    assert_as_promised(total(layers, x, logits), layers[0].expected(x, logits, routes, weight_on_input=True))


@pytest.mark.parametrize("backend", ["deepep_low_latency", "deepep_high_throughput"])
def test_a_rank_that_gets_no_token_and_one_that_sends_none(ranks, backend):
    layers, (x, logits) = ranks(backend), inputs(2, experts=EXPERTS)
    logits[:, :2] += 20
    assert_as_promised(layers[0](x, logits), layers[0].expected(x, logits))
    assert not layers[1](x, logits).any()
    assert layers[0](x[:0], logits[:0]).shape == (0, HIDDEN)


def test_round_robin_placement(config, ranks):
    config.parallel_config.expert_placement_strategy = "round_robin"
    options = router_options(ROUTERS["grouped-softmax"])
    layers, (x, logits) = ranks("mooncake_ep", experts=8, **options), inputs(3)
    assert layers[1].runner.expert_local_to_global.tolist() == [1, 3, 5, 7]
    routes = reference.route(logits, Routing(2, renormalize=False, num_groups=4, top_groups=2, scale=2.5))
    assert_as_promised(total(layers, x, logits), layers[0].expected(x, logits, routes))


def test_vllms_own_batching(ranks):
    layers, (x, logits) = ranks("mooncake_ep"), inputs(5, experts=EXPERTS)
    for rank, layer in enumerate(layers):
        batching = BatchedPrepareAndFinalize(MAX_TOKENS, EXPERTS // RANKS, 1, rank)
        layer.runner.routed_experts.quant_method.moe_kernel = FusedMoEKernel(batching, _kernel(layer).fused_experts)
    assert_as_promised(total(layers, x, logits), layers[0].expected(x, logits))


@pytest.mark.parametrize(("others_tokens", "expected_rows"), [(0, 2), (30, 17)])
def test_the_expected_rows_follow_every_ranks_tokens(config, ranks, others_tokens, expected_rows):
    layer, (x, logits) = ranks("mooncake_ep")[0], inputs(3, experts=EXPERTS)
    with set_forward_context(None, config), mock.patch.object(ck_moe, "batched_experts") as kernels:
        get_forward_context().dp_metadata = DPMetadata(torch.tensor([len(x), others_tokens]))
        layer.runner(x, logits)
    assert kernels.call_args.kwargs["expected_rows"] == expected_rows
