"""VLLM_CK_MOE_PACK=1: bf16 experts that are packed as they load, and every way that they change afterwards."""

import random
import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

import ck_moe
from tests.plugin.bare_layer import (
    DEVICE,
    LoadedLayer,
    as_rank,
    assert_as_promised,
    build,
    call,
    inputs,
    load_matrices,
    process,
    random_weights,
)
from tests.plugin.folders import (
    addresses,
    assert_packed_memory,
    assert_same_experts,
    converted,
    expert_layers,
    load,
    rewrite,
    tensors,
    write_layout,
)
from vllm_ck_moe.decision import LayerFacts, packing_refusal
from vllm_ck_moe.report import describe_layer, describe_model, summary
from vllm_ck_moe.settings import override_packing

pytestmark = [pytest.mark.usefixtures("config"), pytest.mark.xdist_group("checkpoints")]


def _packed_layer(plain, **options):
    with override_packing(True):
        runner = build(**options)
    load_matrices(runner, plain)
    process(runner)
    return LoadedLayer(runner, plain)


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"has_bias": True}, ck_moe.Activation()),
        ({"hidden": 80, "intermediate": 24}, ck_moe.Activation()),
        ({"activation": "relu2_no_mul"}, ck_moe.Activation("relu2", gated=False)),
    ],
    ids=["biases", "unaligned", "no-gate"],
)
def test_a_packed_layer_computes_its_plain_weights(options, activation):
    layer = _packed_layer(random_weights(build(**options)), **options)
    assert describe_layer(layer.runner).packed
    x, logits = inputs(3, hidden=options.get("hidden", 64))
    assert_as_promised(layer(x, logits), layer.expected(x, logits, activation=activation))


def test_a_rank_keeps_the_shifts_of_the_whole_rows(monkeypatch):
    plain = random_weights(build(intermediate=64))
    plain["w2_weight"][:, :, 0] = 4096  # in the other rank's share
    as_rank(monkeypatch, tp_size=2, tp_rank=1)
    experts = _packed_layer(plain, intermediate=64).runner.routed_experts.quant_method.weights.experts()
    whole = ck_moe.pack_weights(plain["w2_weight"])
    assert torch.equal(experts.down_layout.unshuffle_scales(experts.w2_scales)[0], whole.scales)
    assert torch.equal(experts.down_layout.unshuffle(experts.w2), whole.values.chunk(2, -1)[1])


def test_a_layer_that_the_model_pads_keeps_zeros_in_the_rest():
    layer = _packed_layer(random_weights(build(intermediate=24)), intermediate=32, intermediate_size_unpadded=24)
    x, logits = inputs(3)
    assert_as_promised(layer(x, logits), layer.expected(x, logits))


def test_the_balancer_sees_all_that_an_expert_is():
    plain = random_weights(build())
    plain["w2_weight"] *= torch.arange(8, device=DEVICE).exp2()[:, None, None]
    layer, (x, logits) = _packed_layer(plain), inputs(1)
    before = layer(x, logits)
    for rows in layer.runner.get_expert_weights():
        rows.copy_(rows.roll(1, dims=0))
    assert torch.equal(call(layer.runner, x, logits.roll(1, dims=1)), before)


@pytest.mark.parametrize(
    ("change", "mode", "reason"),
    [
        ({}, "auto", None),
        ({"hidden": 80}, "require", None),
        ({"hidden": 80}, "auto", "12-bit kernels are tuned for hidden sizes that are multiples of 32"),
        ({"intermediate": 33}, "require", "not both even"),
        ({"dtype": "float16"}, "auto", "the model is in float16"),
        ({"quantization": "fp8", "scheme": ck_moe.Scheme("fp8", (1, None), (1, None))}, "auto", "quantized"),
        ({"lora": True}, "auto", "vLLM's kernels"),
        ({}, "off", "vLLM's kernels"),
        ({"architecture": "InklingForCausalLM"}, "auto", "writes the experts' weights itself"),
    ],
)
def test_which_layers_are_packed(change, mode, reason):
    refusal = packing_refusal(replace(LayerFacts(experts=8, top_k=2, hidden=64, intermediate=32), **change), mode)
    assert refusal is None if reason is None else reason in refusal


def test_the_variable_packs_what_it_can_and_the_summary_says_why_not_the_rest(monkeypatch):
    unasked = LoadedLayer.of(build(params_dtype=torch.float16, intermediate=33))
    assert "12 bits" not in summary(describe_model(unasked.runner))
    monkeypatch.setenv("VLLM_CK_MOE_PACK", "1")
    packed, odd = build(), LoadedLayer.of(build(intermediate=33))
    process(packed)
    heading, first, second = summary(describe_model(torch.nn.ModuleList([packed, odd.runner]))).splitlines()
    assert heading == "ck-moe runs 2 of 2 MoE layers, 1 in 12 bits"
    assert "64 x 32, bfloat16 in 12 bits; " in first
    assert second.endswith("; not in 12 bits: the sizes 64 and 33 are not both even")
    x, logits = inputs(1)
    assert_as_promised(odd(x, logits), odd.expected(x, logits))


def test_dummy_weights_are_of_the_usual_size(sources):
    (layer,) = expert_layers(load(sources("per-expert"), pack=True, load_format="dummy"))
    experts = layer.quant_method.weights.experts()
    shifts, _ = experts.up_layout.unshuffle_scales(experts.w13_scales)
    weights = ck_moe.unpack_weights(ck_moe.Quantized(experts.up_layout.unshuffle(experts.w13), shifts)).float()
    assert weights.abs().max() < 2e-3
    assert weights.std() == pytest.approx(1e-3 / 3**0.5, rel=0.3)  # vLLM draws from -0.001 to 0.001


@pytest.mark.parametrize("parallel", [{}, {"tp_size": 2, "tp_rank": 0}], ids=["alone", "tp2"])
@pytest.mark.parametrize(("matrix", "value"), [("5.up_proj", torch.nan), ("2.down_proj", -torch.inf)])
def test_a_weight_that_is_not_finite_is_refused_by_name(sources, tmp_path, monkeypatch, matrix, value, parallel):
    def spoil(name, tensor):
        if matrix in name:
            tensor[0, -1] = value
        return tensor

    as_rank(monkeypatch, **parallel)
    source = sources("per-expert")
    spoiled = shutil.copytree(source, tmp_path / "spoiled")
    rewrite(spoiled, spoil)
    message = f"model.layers.0.mlp.experts.{matrix}: weights with a NaN or an infinity"
    with pytest.raises(ValueError, match=message):
        load(spoiled, pack=True)
    running = load(source, pack=True)
    with pytest.raises(ValueError, match=message):
        running.load_weights(tensors(spoiled).items())
    assert_same_experts(running, load(source, pack=True))


def _reload(model, weights):
    reload_weights_from_iterator(model.test_config, model, weights, True)


def _push(model, weights):
    model.load_weights(weights)


def _reload_by_plan(model, weights):
    """As vLLM's NCCL engine does: it traces the loaders, to write straight into the parameters where it can."""
    reload.start_reload(model)
    plan = reload.plan_loads(model, [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in weights])
    reload.load_planned(model, plan, weights)
    reload.finish_reload(model, model.test_config.model_config, DEVICE)


@pytest.mark.parametrize("name", ["per-expert", "unaligned", "transposed", "gpt-oss-bf16"])
@pytest.mark.parametrize(
    ("route", "reload_mode"),
    [(_reload, "direct"), (_reload, "layerwise"), (_reload_by_plan, "direct"), (_push, "direct")],
)
def test_plain_weights_replace_packed_ones_at_the_same_addresses(sources, monkeypatch, name, route, reload_mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", reload_mode)
    model, weights = load(sources(name), pack=True), list(tensors(sources(name, seed=1)).items())
    before = addresses(model)
    random.Random(0).shuffle(weights)
    with set_current_vllm_config(model.test_config):
        route(model, weights)
    assert addresses(model) == before
    assert_same_experts(model, load(sources(name, seed=1), pack=True))


def test_a_layerwise_reload_finishes_each_layer_as_its_last_weight_comes(sources, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    model = load(sources("per-expert"), pack=True)
    (layer,) = expert_layers(model)
    *weights, last = (item for item in tensors(sources("per-expert", seed=1)).items() if ".experts." in item[0])
    reload.initialize_layerwise_reload(model)
    model.load_weights(weights)
    assert layer.w13_weight.is_meta
    loaded = model.load_weights([last])
    assert layer.quant_method.weights.is_shuffled
    assert "model.layers.0.mlp.experts.routed_experts.w13_weight_shift" in loaded


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made inside held at once."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def storages(tree):
            real = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and not leaf.is_meta)
            return {id(storage): storage for storage in map(torch.Tensor.untyped_storage, real)}

        result = function(*args, **kwargs or {})
        given = storages((args, kwargs))
        for key, storage in storages(result).items():
            if key not in given and function is not torch.ops.aten.set_.source_Storage:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


@pytest.mark.parametrize(
    ("layout", "sizes"),
    [
        ("per-expert", {"moe_intermediate_size": 256, "num_experts": 8}),
        ("gpt-oss-bf16", {"intermediate_size": 256, "num_local_experts": 8}),
        ("transposed", {"intermediate_size": 256, "num_local_experts": 8}),
    ],
)
def test_loading_never_needs_more_than_one_layer_beyond_the_packed_weights(tmp_path, layout, sizes):
    source = write_layout(tmp_path / "model", layout, num_hidden_layers=6, **sizes)
    load(source, pack=True, load_format="dummy")  # for what vLLM allocates only once
    for folder in (source, converted(source, pack=True)):
        with PeakMemory() as memory:
            model = load(folder, pack=True)
        assert_packed_memory(model, memory.held, memory.peak)
