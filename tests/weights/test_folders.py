"""The ways in which real folders vary, and the errors for those that cannot be converted."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ck_moe_weights import convert, revert, undo
from tests.weights.checkpoints import (
    INDEX,
    contents,
    edit_json,
    expert_tensors,
    other_tensors,
    write,
    write_json,
)
from tests.weights.round_trip import round_trip

FIRST, LAST = "model-00001-of-00003.safetensors", "model-00003-of-00003.safetensors"
MATRIX = "model.layers.1.mlp.experts.2.up_proj.weight"
ALL = expert_tensors().keys()


def _repoint(source, old, new):
    index = (source / INDEX).read_text()
    (source / INDEX).write_text(index.replace(json.dumps(old), json.dumps(new)))


def _refused(source, message):
    before = set(source.parent.iterdir())
    with pytest.raises(ValueError, match=message):
        convert(source, source.with_name("target"))
    assert set(source.parent.iterdir()) == before


def test_shards_in_a_subfolder(source):
    (source / "tensors").mkdir()
    (source / FIRST).rename(source / "tensors" / FIRST)
    _repoint(source, FIRST, f"./tensors/{FIRST}")
    assert round_trip(source).keys() == ALL


def test_shards_with_no_index(source):
    (source / INDEX).unlink()
    assert round_trip(source).keys() == ALL
    (source / LAST).unlink()
    _refused(source, f"{LAST} is missing")


def test_tensors_that_the_index_leaves_out(source):
    places = json.loads((source / INDEX).read_text())["weight_map"]
    edit_json(source / INDEX, weight_map={name: place for name, place in places.items() if name != MATRIX})
    assert round_trip(source).keys() == ALL


def test_second_copies_of_the_weights_are_left_out_and_all_else_is_kept(source, target):
    copies = [
        *("consolidated.safetensors", "consolidated.safetensors.index.json", "consolidated.00.pt", "model.safetensors"),
        *("pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json", "Q4.gguf"),
        *("original/model.safetensors", "original/consolidated.00.pth", "metal/model.bin"),
    ]
    kept = ["training_args.bin", "speech/model.safetensors", "mtp.safetensors", "a b/ü.txt", ".gitattributes"]
    kept += ["original/tokenizer.model", "original/params.json"]
    for name in [*copies, *kept, ".git/HEAD", ".cache/huggingface/x.incomplete"]:
        (source / name).parent.mkdir(exist_ok=True, parents=True)
        (source / name).write_text(name)
    assert convert(source, target).left_out == sorted(copies)
    converted = contents(target)
    assert {name for name in converted if not undo.is_added(name)} == {
        *kept,
        *("config.json", "tokenizer.json", INDEX, FIRST, "model-00002-of-00003.safetensors", LAST),
    }
    assert all(converted[name] == (source / name).read_bytes() for name in [*kept, INDEX, "tokenizer.json"])
    assert "vllm-ck-moe" in converted[undo.NOTE].decode()


def test_a_snapshot_of_read_only_links(source, tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for path in source.iterdir():
        (snapshot / path.name).symlink_to(f"../../source/{path.name}")
        path.chmod(0o444)
    assert round_trip(snapshot).keys() == ALL
    for path in snapshot.with_name("converted-False").iterdir():
        assert not path.is_symlink()
        assert path.stat().st_mode & 0o200


def test_configs_as_they_come(source):
    """Nested, in other spellings, with a bare Infinity, remote code and Windows' marks."""
    text = {"model_type": "deepseek_v3", "n_routed_experts": 3, "moe_topk": 2, "hidden_size": 80}
    text |= {"intermediate_size": 999, "moe_intermediate_size": 24, "limit": [0.0, float("inf")], "name": "模型"}
    config = {"model_type": "kimi_k25", "text_config": text, "auto_map": {"AutoConfig": "remote.Config"}}
    (source / "config.json").write_text(json.dumps(config, indent=4, ensure_ascii=False), "utf-8-sig", newline="\r\n")
    (source / "remote.py").write_text("raise SystemExit('ran')")
    assert round_trip(source).keys() == ALL
    converted = json.loads((source.with_name("converted-False") / "config.json").read_text())
    assert converted == config | {"ck_moe": converted["ck_moe"]}


@pytest.mark.parametrize("pack", [False, True])
def test_look_alikes_dense_layers_and_prediction_layers_stay_plain(tmp_path, pack):
    routed = {name: tensor for name, tensor in expert_tensors().items() if "layers.1." in name}
    names = [
        *(f"model.layers.1.mlp.{shared}.up_proj.weight" for shared in ("shared_expert", "shared_experts")),
        *("model.layers.1.share_expert.up_proj.weight", "model.layers.1.mlp.shared_expert_gate.weight"),
        *("model.layers.1.mlp.gate.weight", "model.layers.1.shared_mlp.input_linear.weight"),
        *("model.layers.0.mlp.gate_proj.weight", "model.layers.0.block_sparse_moe.up_proj.weight"),
        *("model.visual.layers.1.mlp.experts.0.up_proj.weight", "mtp.layers.0.mlp.experts.gate_up_proj"),
        "model.layers.2.mlp.experts.0.up_proj.weight",
    ]
    alike = {name: torch.randn(24, 80).bfloat16() for name in names}
    assert round_trip(write(tmp_path / "source", tensors=routed | alike), pack).keys() == routed.keys()


def _fp8(layer="layers."):
    tensors = expert_tensors()
    for name in [name for name in tensors if layer in name]:
        tensors[name], tensors[f"{name}_scale"] = tensors[name].to(torch.float8_e4m3fn), torch.tensor(2.0)
    return tensors


def test_each_tensor_is_judged_by_its_own_dtype(tmp_path):
    config = {"compression_config": {"quant_method": "compressed-tensors", "ignore": ["re:.*mlp.gate"]}}
    matrices = round_trip(write(tmp_path / "source", tensors=_fp8("layers.0."), shards=2, config=config))
    assert matrices.keys() == ALL


def _without(tensors, part):
    return {name: tensor for name, tensor in tensors.items() if part not in name}


_ROUTER = {"model.layers.1.mlp.gate.weight": torch.zeros(3, 80)}
_STACK = {"model.layers.1.mlp.experts.gate_up_proj": torch.zeros(3, 48, 80)}
_BIAS = {MATRIX.replace("weight", "bias"): torch.zeros(24)}
BAD_MODELS = {
    "matrix": (_without(expert_tensors(), MATRIX), {}, f"{MATRIX} is missing"),
    "expert": (_without(expert_tensors(), "1.mlp.experts.0."), {}, r"layers.1.mlp.experts.0.gate_proj.weight is miss"),
    "part": (_without(expert_tensors(), "down_proj"), {}, "the down matrix of the experts in layers.0 is missing"),
    "layer": (_without(expert_tensors(), "layers.1."), {}, "layers.1 has no tensors"),
    "routed": (_without(expert_tensors(), "layers.1.") | _ROUTER, {}, r"layers.1.mlp.gate.weight routes to are miss"),
    "twice": (expert_tensors() | _STACK, {}, "hold the same matrix"),
    "scale": (_without(_fp8(), f"{MATRIX}_scale"), {}, f"the scales of {MATRIX} are missing"),
    "bias": (expert_tensors() | _BIAS, {}, r"experts.0.up_proj.bias is missing"),
    "shape": (expert_tensors() | {MATRIX: torch.zeros(24, 64)}, {}, rf"{MATRIX} is F32 \[24, 64\], .* \[24, 80\]"),
    "dtype": (expert_tensors() | {MATRIX: torch.zeros(24, 80).double()}, {}, f"{MATRIX}"),
    "fewer": (None, {"num_experts": 2}, r"experts\.2\..* is one too many"),
    "more": (None, {"num_experts": 4}, r"experts\.3\.gate_proj.weight is missing"),
    "layers": (None, {"num_hidden_layers": "2"}, "number of layers"),
    "size": (None, {"hidden_size": None}, "hidden_size"),
    "dense": (other_tensors(), {}, "no tensor is named as the experts of qwen3_moe are"),
    "architecture": (None, {"model_type": "dbrx"}, "architecture 'dbrx'.* shuffles experts as they load"),
    "nvfp4": (_fp8() | {f"{MATRIX}_scale_2": torch.ones(1)}, {}, "no kernel runs NVFP4"),
    "quark": (_fp8(), {"quantization_config": {"quant_method": "quark"}}, "no kernel runs quark"),
    "mlx": (None, {"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
}


@pytest.mark.parametrize("case", BAD_MODELS)
def test_a_model_that_cannot_be_converted(tmp_path, case):
    tensors, config, message = BAD_MODELS[case]
    _refused(write(tmp_path / "source", tensors=tensors, config=config), message)


def _rewrite(name, change):
    return lambda source: (source / name).write_bytes(change((source / name).read_bytes()))


def _resave(more=(), metadata=None):
    return lambda source: save_file(load_file(source / LAST) | dict(more), source / LAST, metadata)


_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
BAD_FILES = {
    "missing": (lambda source: (source / LAST).unlink(), f"{LAST} is missing"),
    "cut": (_rewrite(LAST, lambda data: data[:-1]), f"{LAST} is cut short"),
    "cut-header": (_rewrite(LAST, lambda data: data[:40]), f"{LAST} is damaged or incomplete"),
    "empty": (_rewrite(LAST, lambda data: b""), f"{LAST} is damaged or incomplete"),
    "longer": (_rewrite(LAST, lambda data: data + b"x"), f"{LAST} is damaged"),
    "web-page": (_rewrite(LAST, lambda data: b"<!doctype html>"), f"{LAST} is damaged"),
    "offsets": (_rewrite(LAST, lambda data: data.replace(b"[80,24]", b"[80,25]", 1)), "do not make BF16"),
    "pointer": (_rewrite(LAST, lambda data: _POINTER), f"{LAST} is only a Git LFS pointer"),
    "tokenizer": (_rewrite("tokenizer.json", lambda data: _POINTER), "tokenizer.json is only a Git LFS pointer"),
    "stale": (lambda source: _repoint(source, FIRST, LAST), f"is stale: .* is not in {LAST}"),
    "no-map": (lambda source: write_json(source / INDEX, {"weight_map": [1]}), "has no weight_map"),
    "index": (_rewrite(INDEX, lambda data: data[:-1]), f"{INDEX} is not valid JSON"),
    "config": (lambda source: (source / "config.json").unlink(), "cannot read .*config.json"),
    "repeated": (_resave({MATRIX: expert_tensors()[MATRIX]}), f"{MATRIX} is in two shards"),
    "mlx": (_resave(metadata={"format": "mlx"}), f"{LAST} holds MLX weights"),
    "link": (lambda source: (source / "vocab").symlink_to("gone"), "vocab is a broken link"),
    "loop": (lambda source: (source / "up").symlink_to(".."), "up links to a folder that holds it"),
    "pipe": (lambda source: os.mkfifo(source / "pipe"), "pipe is no ordinary file"),
    "note": (lambda source: (source / undo.NOTE).touch(), "left from a converted folder"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_damaged_folder(source, case):
    damage, message = BAD_FILES[case]
    damage(source)
    _refused(source, message)


@pytest.mark.parametrize("place", ["../outside.safetensors", "a/../../outside.safetensors", "{}/outside.safetensors"])
def test_an_index_cannot_lead_outside_its_folder(source, tmp_path, place):
    shutil.copy(source / FIRST, tmp_path / "outside.safetensors")
    _repoint(source, FIRST, place.format(tmp_path))
    _refused(source, "outside its folder")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model.bin", "pytorch_model.bin, which is pickled"),
        ("model.pt", "model.pt, which is pickled"),
        ("Q4.gguf", "GGUF"),
        ("adapter_model.safetensors", "an adapter"),
        ("model-rank-0-part-0.safetensors", "pre-sharded"),
        ("README.md", "no safetensors files"),
    ],
)
def test_other_kinds_of_folder_are_refused_by_name(tmp_path, name, message):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / name).touch()
    _refused(tmp_path / "source", message)


def test_a_second_conversion_is_refused_even_with_the_old_config(source, packed):
    _refused(packed, "converted already")
    shutil.copy(source / "config.json", packed)
    _refused(packed, f"{FIRST} is converted already")


def test_edits_after_conversion_survive_the_way_back(packed, target):
    edit_json(packed / "config.json", rope_theta=5)
    (packed / "tokenizer.json").write_text("new")
    revert(packed, target)
    config = json.loads((target / "config.json").read_text())
    assert config["rope_theta"] == 5
    assert "ck_moe" not in config
    assert (target / "tokenizer.json").read_text() == "new"
