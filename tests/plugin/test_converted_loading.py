"""Converted folders through vLLM's loader, against their sources, parameter by parameter."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader import ShardedStateLoader
from vllm.model_executor.model_loader.reload.inplace import reload_weights

import ck_moe
from ck_moe_weights import panels
from tests.plugin.bare_layer import as_rank
from tests.plugin.checkpoints import CASES
from tests.plugin.folders import (
    LAYOUTS,
    addresses,
    assert_same_experts,
    converted,
    expert_layers,
    load,
    load_unprocessed,
    rewrite,
    tensors,
)
from vllm_ck_moe import loading
from vllm_ck_moe.converted import Converted
from vllm_ck_moe.report import describe_model, summary

pytestmark = [pytest.mark.usefixtures("config"), pytest.mark.xdist_group("checkpoints")]

RANKS = {"alone": {}, "tp2": {"tp_size": 2, "tp_rank": 1}, "ep2": {"ep_size": 2, "ep_rank": 1, "use_ep": True}}
# One for each way that vLLM's loaders treat quantized values.
FORMATS = ["fp8-block", "int8", "int4-zeros", "gptq", "awq", "gptq-wna16", "mxfp4", "gpt-oss"]


def _on_ranks(names):
    """gpt-oss's loader asks the process group for its experts, so test_two_ranks.py has those cases."""
    return [(name, rank) for name in names for rank in RANKS if not (rank == "ep2" and name.startswith("gpt-oss"))]


@pytest.fixture
def rank(request, monkeypatch):
    as_rank(monkeypatch, **RANKS[request.param])
    if request.param == "tp2":
        monkeypatch.setattr(FusedMoEParallelConfig, "flatten_tp_across_dp_and_pcp", lambda **_: (2, 1))


@pytest.fixture
def _no_stock_backend():
    """Stock layers are loaded here but never run, so the machine need not have their kernels."""
    with skip_checkpoint_backend_selection():
        yield


@pytest.mark.parametrize(
    ("name", "rank"),
    _on_ranks([*LAYOUTS, *FORMATS]) + [(name, "tp2") for name in CASES if name not in FORMATS],
    indirect=["rank"],
)
def test_a_converted_folder_loads_as_its_source_does(sources, name, rank):
    source, options = sources(name), CASES[name].options if name in CASES else {}
    assert_same_experts(load(converted(source), **options), load(source, **options))


@pytest.mark.parametrize(("name", "rank"), _on_ranks(LAYOUTS), indirect=["rank"])
def test_packing_gives_the_same_bits_wherever_it_is_done(sources, name, rank):
    source = sources(name)
    packed_at_load = load(source, pack=True)
    assert all(report.packed for report in describe_model(packed_at_load).values())
    assert_same_experts(load(converted(source, pack=True)), packed_at_load)
    assert_same_experts(load(converted(source), pack=True), packed_at_load)


@pytest.mark.parametrize("name", ["per-expert", "fused", "fp8-block", "mxfp4"])
@pytest.mark.parametrize("rank", ["alone", "tp2"], indirect=True)
def test_whole_tiles_are_not_restored_one_tensor_at_a_time(sources, name, rank):
    folder = converted(sources(name))
    with mock.patch.object(Converted, "_copy_to") as copy, mock.patch.object(Converted, "restore") as restore:
        load(folder)
    assert (copy.call_count, restore.call_count) == (0, 0)


def test_the_later_of_two_copies_of_a_matrix_wins(sources, tmp_path):
    folder, name = shutil.copytree(converted(sources("per-expert")), tmp_path / "twice"), "experts.3.up_proj"
    other = tensors(sources("per-expert", seed=1))
    save_file({key: tensor for key, tensor in other.items() if name in key}, folder / "patch.safetensors")
    expected = shutil.copytree(sources("per-expert"), tmp_path / "expected")
    rewrite(expected, lambda key, tensor: other[key] if name in key else tensor)
    assert_same_experts(load(folder), load(expected))


@pytest.mark.parametrize("plain", ["0.down_proj", "3.up_proj"], ids=["first", "later"])
def test_plain_matrices_may_lie_among_converted_ones(sources, tmp_path, plain):
    source = sources("per-expert")
    mixed = shutil.copytree(converted(source), tmp_path / "mixed")
    rewrite(mixed, lambda name, tensor: tensors(source)[name] if plain in name else tensor)
    assert_same_experts(load(mixed), load(source))


@pytest.mark.usefixtures("_no_stock_backend")
@pytest.mark.parametrize("name", [*LAYOUTS, *FORMATS])
def test_off_gives_stock_the_sources_weights(sources, name):
    assert_same_experts(load_unprocessed(converted(sources(name))), load_unprocessed(sources(name)))


@pytest.mark.usefixtures("_no_stock_backend")
@pytest.mark.parametrize("name", ["per-expert", "transposed", "gpt-oss-bf16"])
@pytest.mark.parametrize(
    ("mode", "options"), [("off", {}), ("auto", {"enable_lora": True}), ("require", {"dtype": "float16"})], ids=str
)
def test_a_layer_that_is_not_packed_gets_what_a_packed_folder_stands_for(sources, name, mode, options):
    source = sources(name)
    expected = load_unprocessed(source)
    dtype = getattr(torch, options.get("dtype", "bfloat16"))
    for layer in expert_layers(expected):
        for param in layer.parameters():
            param.data = (ck_moe.unpack_weights(ck_moe.pack_weights(param)) if param.ndim == 3 else param).to(dtype)
    assert_same_experts(load_unprocessed(converted(source, pack=True), mode, **options), expected)


@pytest.mark.usefixtures("_no_stock_backend")
@pytest.mark.parametrize(
    ("name", "pack", "rank"),
    [
        (name, pack, rank)
        for name in [*LAYOUTS, *FORMATS]
        for pack, rank in [(False, "alone"), (False, "tp2"), (True, "alone"), (True, "tp2")]
        if name in LAYOUTS or not pack
    ],
    indirect=["rank"],
)
def test_stock_refuses_a_converted_folder(sources, name, pack, rank, monkeypatch):
    monkeypatch.setattr(loading, "_marker", lambda _: None)  # as if there were no plugin
    with pytest.raises(RuntimeError, match=r"must match the size|is invalid for input of size"):
        load_unprocessed(converted(sources(name), pack), "off")


@pytest.mark.parametrize(
    "options",
    [
        {"load_format": "safetensors"},
        {"safetensors_load_strategy": "eager"},
        {"model_loader_extra_config": {"enable_multithread_load": True}},
    ],
    ids=str,
)
def test_other_ways_of_reading_the_files(sources, options):
    source = sources("per-expert")
    assert_same_experts(load(converted(source), **options), load(source))


def test_a_stray_params_file_is_left_alone(sources, tmp_path):
    folder = shutil.copytree(sources("per-expert"), tmp_path / "model")
    (folder / "params.json").write_text("[]")
    assert_same_experts(load(folder), load(sources("per-expert")))


def _from_a_later_release(source, tmp_path):
    folder = shutil.copytree(converted(source), tmp_path / "newer")
    config = json.loads((folder / "config.json").read_text())
    config["ck_moe"]["version"] += 1
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(("mode", "load_format"), [("require", "auto"), ("off", "auto"), ("auto", "dummy")])
def test_a_newer_format_stops_start_up(sources, tmp_path, mode, load_format):
    with pytest.raises(ValueError, match=r"newer: the checkpoint was converted to ck-moe format 2.*upgrade"):
        load(_from_a_later_release(sources("per-expert"), tmp_path), mode, load_format=load_format)


def _staged(tensor, device):
    """With the extra copy that is made on the way to a GPU."""
    if device is not None and device.type != "meta":
        tensor = torch.empty_like(tensor).copy_(tensor)
    return tensor.to(device)


def _reload(model, folder):
    with set_current_vllm_config(model.test_config):
        reload_weights(model.test_config, model, None, str(folder), True)


@pytest.mark.parametrize("reload_mode", ["direct", "layerwise"])
@pytest.mark.parametrize(
    ("name", "pack"), [("per-expert", False), ("per-expert", True), ("gpt-oss-bf16", True), ("gptq-wna16", False)]
)
def test_a_reload_follows_the_folder_that_it_names(sources, monkeypatch, name, pack, reload_mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", reload_mode)
    monkeypatch.setattr(panels, "moved", _staged)
    first, second = sources(name), sources(name, seed=1)
    for start, folder in ((first, converted(second, pack)), (converted(first, pack), second)):
        model = load(start, pack=pack)
        before = addresses(model)
        _reload(model, folder)
        assert addresses(model) == before
        assert_same_experts(model, load(second, pack=pack))


def test_a_reload_refuses_a_newer_format(sources, tmp_path):
    model = load(converted(sources("per-expert")))
    with pytest.raises(ValueError, match="ck-moe format 2"):
        _reload(model, _from_a_later_release(sources("per-expert"), tmp_path))


@pytest.mark.parametrize("name", ["per-expert", "fused", "gpt-oss-bf16"])
@pytest.mark.parametrize("packed_folder", [False, True])
@pytest.mark.parametrize("packed_layer", [False, True])
def test_tiles_that_come_with_no_folder_are_refused(sources, name, packed_folder, packed_layer):
    model = load(sources(name), pack=packed_layer)
    with pytest.raises((RuntimeError, ValueError), match=r"must match the size|this rank's share is"):
        model.load_weights(tensors(converted(sources(name), packed_folder)).items())
    assert_same_experts(model, load(sources(name), pack=packed_layer))


@pytest.mark.usefixtures("_no_stock_backend")
def test_a_sharded_state_is_plain_whatever_its_config_says(sources, tmp_path):
    source = sources("per-expert")
    shutil.copy(converted(source, pack=True) / "config.json", tmp_path)
    ShardedStateLoader.save_model(load_unprocessed(source), str(tmp_path))
    model = load(tmp_path, load_format="sharded_state")
    assert_same_experts(model, load(source))
    assert "not in 12 bits: --load-format sharded_state" in summary(describe_model(model))
