"""Our layer beside stock's on a GPU, where vLLM's compiled routers and activations can run."""

import itertools

import pytest
import torch
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode

from ck_moe import reference
from tests.plugin.bare_layer import DEVICE, LoadedLayer, build, inputs, router_options
from tests.plugin.cases import ACTIVATIONS, LOUD, ROUTERS
from vllm_ck_moe.report import describe_layer

pytestmark = pytest.mark.gpu

SHAPE = {"experts": 16, "top_k": 3, "hidden": 256, "intermediate": 128}
# Each side may be the promised error away from the truth.
BOUND = reference.RelativeError(*(2 * error for error in reference.PROMISED_ERROR))


@pytest.fixture
def pair(config):
    """Builds stock's layer and ours on the same weights."""

    def build_pair(**options):
        config.kernel_config.moe_backend = "triton"
        stock = LoadedLayer.of(build("off", **SHAPE | options))
        config.kernel_config.moe_backend = "auto"
        ours = LoadedLayer.of(build("require", **SHAPE | options), stock.plain)
        assert describe_layer(ours.runner).experts
        assert not describe_layer(stock.runner).experts
        return stock, ours

    return build_pair


def _inputs(tokens, **options):
    return inputs(tokens, SHAPE["hidden"], SHAPE["experts"], **options)


def _assert_close(ours, stock):
    error = reference.relative_error(ours, stock.double())
    assert error.within(BOUND), error


# Each pair is one compilation, so every activation meets one router, not all of them.
@pytest.mark.parametrize(("activation", "router"), list(zip(ACTIVATIONS, itertools.cycle(ROUTERS))))
def test_activations_and_routers(pair, activation, router):
    stock, ours = pair(**ACTIVATIONS[activation][0], **router_options(ROUTERS[router], SHAPE["experts"]))
    assert describe_layer(ours.runner).fused
    x, logits = _inputs(1, std=LOUD)
    for rolled in (logits.roll(shift, dims=1) for shift in range(8)):
        _assert_close(ours(x, rolled), stock(x.clone(), rolled))


@pytest.mark.parametrize("mode", RoutedScaleMode)
@pytest.mark.parametrize("tokens", [4, 300], ids=["second-stream", "one-stream"])
def test_routed_scale_with_a_shared_expert(pair, mode, tokens):
    shared = torch.nn.Tanh()
    options = router_options(ROUTERS["grouped-sigmoid"], SHAPE["experts"])
    stock, ours = pair(shared_experts=shared, routed_scale_mode=mode, params_dtype=torch.float16, **options)
    x, logits = _inputs(tokens, dtype=torch.float16)
    _assert_close(ours(x, logits), stock(x.clone(), logits))


def test_a_models_own_routing_function(pair):
    def top_1(hidden_states, gating_output, topk, renormalize):
        scores, ids = gating_output.topk(topk)
        return scores.sigmoid(), ids.int()

    stock, ours = pair(top_k=1, custom_routing_function=top_1, apply_router_weight_on_input=True)
    x, logits = _inputs(4)
    _assert_close(ours(x, logits), stock(x.clone(), logits))


@pytest.mark.parametrize("tokens", [4, 300])
def test_a_cuda_graph_follows_its_inputs_padding_and_weights(pair, tokens):
    stock, ours = pair(shared_experts=torch.nn.Tanh())
    x, logits = _inputs(tokens)
    padding = torch.zeros(tokens, dtype=torch.bool, device=DEVICE)
    for layer in (stock, ours):  # the shared workspace reaches its size before the capture
        layer(x.clone(), logits, padding)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ours(x, logits, padding)

    w2 = stock.plain["w2_weight"].roll(1, dims=0)
    for layer in (stock, ours):
        param = layer.runner.routed_experts.w2_weight
        param.weight_loader(param, w2, "w2_weight", "w2", 0)
    x.neg_()
    logits.neg_()
    expected = stock(x.clone(), logits)
    padding[-1], x[-1], logits[-1] = True, torch.nan, torch.nan
    graph.replay()
    _assert_close(out[:-1], expected[:-1])
    assert torch.equal(out[:-1], ours(x, logits, padding)[:-1])
