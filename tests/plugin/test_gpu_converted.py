"""Converted folders and 12-bit experts through vLLM's loader on a GPU, which then restores and packs them."""

import gc

import pytest
import torch
from vllm.utils.torch_utils import set_default_torch_num_threads

from ck_moe import reference
from tests.plugin.bare_layer import as_rank, inputs
from tests.plugin.folders import assert_packed_memory, assert_same_experts, converted, load, write_layout
from tests.plugin.loaded_model import LoadedModel, engine_config
from vllm_ck_moe.report import describe_layer

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("config")]

BF16 = ["per-expert", "unaligned", "cut-tiles", "fused", "transposed", "gpt-oss-bf16"]
QUANTIZED = ["fp8-block", "int4-zeros", "gpt-oss"]


@pytest.fixture(autouse=True)
def _several_threads():
    """As vLLM has while it loads. Weights then go through pinned memory."""
    with set_default_torch_num_threads(4):
        yield


@pytest.mark.parametrize(
    ("name", "ranks"), [(name, ranks) for name in BF16 + QUANTIZED for ranks in ([1] if "gpt-oss" in name else [1, 2])]
)
def test_a_converted_folder_loads_as_its_source_does(sources, monkeypatch, name, ranks):
    as_rank(monkeypatch, tp_size=ranks, tp_rank=ranks - 1)
    source = sources(name)
    assert_same_experts(load(converted(source)), load(source))
    if name in BF16:  # The GPU packs one, and the CPU packed the other.
        assert_same_experts(load(converted(source, pack=True)), load(source, pack=True))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 16, "num_hidden_layers": 4}
    return write_layout(tmp_path_factory.mktemp("gpu") / "model", "per-expert", **sizes)


def _output(folder, mode="require"):
    model = LoadedModel.of(engine_config(folder), mode)
    x, logits = inputs(300, 512, 16)
    return describe_layer(model.runner), torch.cat([model(x[:tokens], logits[:tokens].clone()) for tokens in (3, 300)])


@pytest.mark.parametrize("mode", ["require", "off"])
def test_a_converted_folder_computes_the_same_bits(source, mode):
    (report, output), (_, expected) = _output(converted(source), mode), _output(source, mode)
    assert report.experts == (mode == "require")
    assert expected.count_nonzero() > expected.numel() // 2
    assert torch.equal(output, expected)


def test_packed_experts_compute_what_unpacked_ones_do(source):
    (report, output), (_, expected) = _output(converted(source, pack=True)), _output(source)
    error = reference.relative_error(output, expected.double())
    print(f"packed against unpacked: {error}")
    assert report.packed
    assert error.within(reference.PROMISED_ERROR)


@pytest.mark.parametrize("from_packed_folder", [False, True])
def test_loading_never_needs_more_than_one_layer_beyond_the_packed_weights(source, from_packed_folder):
    folder = converted(source, pack=True) if from_packed_folder else source
    load(folder, pack=True)  # for what vLLM allocates only once
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = load(folder, pack=True)
    assert_packed_memory(model, torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before)
