"""Each format through vLLM's loader and a low-latency dispatch, which widens most of these hidden sizes."""

import contextlib

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

from tests.plugin.bare_layer import assert_as_promised
from tests.plugin.checkpoints import CASES
from tests.plugin.folders import assert_same_experts, converted, discard_experts, tensors
from tests.plugin.loaded_model import LoadedModel, engine_config
from tests.plugin.processes import RANKS
from tests.plugin.ranks import MAX_TOKENS, as_dispatching_rank, assert_close, total, uneven_inputs
from vllm_ck_moe.report import describe_layer
from vllm_ck_moe.settings import override_packing

pytestmark = [pytest.mark.xdist_group("checkpoints"), pytest.mark.usefixtures("config")]

# One for each way of storing scales. gpt-oss finds its rank by itself, so test_engine_ranks.py has it.
EIGHT_BIT = ["fp8-partial-blocks", "fp8-tensor-static", "compressed-fp8-channel", "online-fp8", "int8"]
FOUR_BIT = ["int4-zeros", "gptq-biases", "awq", "gptq-wna16", "compressed-mxfp4"]


@contextlib.contextmanager
def _fresh_memory_is_nan():
    torch.use_deterministic_algorithms(True)  # which fills what torch.empty returns
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture
def ranks(monkeypatch):
    """Loads each rank's model."""

    def load(folder, **options):
        models = []
        for rank in range(RANKS):
            as_dispatching_rank(monkeypatch, "deepep_low_latency", rank)
            config = engine_config(folder, **options)
            config.scheduler_config.max_num_batched_tokens = MAX_TOKENS
            with _fresh_memory_is_nan():
                models.append(LoadedModel.of(config))
        return models

    return load


@pytest.mark.parametrize("name", EIGHT_BIT + FOUR_BIT)
def test_a_quantized_format(checkpoints, ranks, name):
    checkpoint, case, in_fp8 = checkpoints(name), CASES[name], "fp8" in name
    models, (x, logits) = ranks(checkpoint.folder, **case.options), uneven_inputs(8, case.hidden, case.experts)
    assert describe_layer(models[0].runner).detail.endswith(f"dispatched in {'fp8' if in_fp8 else 'bfloat16'}")
    format = models[0].layer.quant_method.problem().scheme.format
    assert_close(total(models, x, logits), lambda: checkpoint.expected(x, logits), format)


@pytest.mark.parametrize(("convert", "pack"), [(False, True), (True, False)])
def test_converted_and_12_bit_experts(sources, ranks, convert, pack):
    source = sources("per-expert")
    alone = LoadedModel.of(engine_config(source))
    with override_packing(pack):
        models = ranks(converted(source, pack) if convert else source)
    assert describe_layer(models[0].runner).packed == pack
    x, logits = alone.inputs()
    assert_as_promised(total(models, x, logits), alone(x, logits).double())


@pytest.mark.parametrize(
    ("name", "pack", "route"),
    [
        ("per-expert", False, "layerwise"),
        ("per-expert", True, "direct"),
        ("awq", False, "direct"),
        ("fp8-partial-blocks", False, "pushed"),
    ],
)
def test_new_weights_in_a_widened_layer_equal_a_fresh_load(sources, ranks, monkeypatch, name, pack, route):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise" if route == "layerwise" else "auto")
    with override_packing(pack):
        running, fresh = ranks(sources(name))[-1], ranks(sources(name, 1))[-1]
    weights = tensors(sources(name, 1)).items()
    with set_current_vllm_config(running.config), _fresh_memory_is_nan():
        if route == "pushed":
            running.model.load_weights(weights)
        else:
            discard_experts(running.model)
            reload_weights_from_iterator(running.config, running.model, weights, True)
    assert_same_experts(running.model, fresh.model)
