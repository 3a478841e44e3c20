"""What `check` works out before it imports vLLM: the GPU, the model's files, and a user's mistakes."""

import shutil
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import httpx
import huggingface_hub
import pytest
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from ck_moe_weights import convert
from ck_moe_weights.shards import LFS_POINTER, Shard
from tests.check.checks import invoke
from tests.weights.checkpoints import LAYOUTS, edit_json, write
from vllm_ck_moe.check.checkpoint import NotCompared, find_misfit, find_model
from vllm_ck_moe.check.gpus import named_gpu


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "model", shards=2)


@pytest.mark.parametrize(
    ("name", "key", "shared_memory"),
    [
        *(
            (name, "sm90x132", 232_448)
            for name in ("NVIDIA H200", "NVIDIA H200 NVL", "NVIDIA GH200 480GB", "h100-sxm5")
        ),
        *((name, "sm90x78", 232_448) for name in ("NVIDIA H20", "NVIDIA H20-3e", " SM90x78 ")),
        ("NVIDIA H100 PCIe", "sm90x114", 232_448),
        ("NVIDIA A100-SXM4-80GB", "sm80x108", 166_912),
        ("NVIDIA A10", "sm86x72", 101_376),
        ("NVIDIA GeForce RTX 4090", "sm89x128", 101_376),
        ("rtx4090", "sm89x128", 101_376),
        ("AMD Instinct MI300X VF", "gfx942x304", 65_536),
    ],
)
def test_a_gpus_name_leads_to_its_size(name, key, shared_memory):
    gpu = named_gpu(name)
    assert (f"{gpu.arch}x{gpu.processors}", gpu.shared_memory) == (key, shared_memory)


@pytest.mark.parametrize(
    "name", ["", "H2", "H2000", "H100 or A100", "NVIDIA H100 MIG 3g.40gb", "sm90", "sm90x0", "sm7x8"]
)
def test_an_unknown_gpu_is_not_guessed(folder, name):
    error = invoke(folder, "--gpu", name).error
    assert error.startswith(f"ck-moe: --gpu {name!r} names no one GPU that check knows; give one of H100, H200")


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"VLLM_CK_MOE": "on"}, "VLLM_CK_MOE must be auto, require or off, not 'on'"),
        ({"VLLM_CK_MOE_PACK": "yes"}, "VLLM_CK_MOE_PACK must be 0 or 1"),
        ({"VLLM_CK_MOE_CONFIGS": "no-such-folder"}, "'no-such-folder' is not a folder"),
        ({"VLLM_PLUGINS": "other"}, "VLLM_PLUGINS=other leaves out ck_moe"),
    ],
)
def test_a_bad_setting(folder, environment, message):
    assert message in invoke(folder, **environment).error


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "config.json: No such file"),
        (b"{", "config.json is not valid JSON"),
        ("{}".encode("utf-8-sig"), "starts with a byte-order mark"),
        ("{}".encode("utf-16"), "starts with a byte-order mark"),
        (b"[]", "does not hold a JSON object"),
        (b'{"ck_moe": {"version": 99}}', "converted to ck-moe format 99"),
    ],
)
def test_a_bad_config(tmp_path, config, message):
    if config:
        (tmp_path / "config.json").write_bytes(config)
    assert message in invoke(tmp_path).error


def test_what_is_no_model(folder):
    assert "is no folder, and no Hugging Face name" in invoke(folder / "absent").error
    assert "is a file; name the model's folder" in invoke(folder / "tokenizer.json").error
    assert "name the model first" in invoke("--enable-lora", folder).error
    assert find_model(str(folder / "config.json")) == str(folder)


@pytest.mark.parametrize(("installed", "message"), [("0.35.1", "vLLM 0.35.1 is installed"), (None, "pip install")])
def test_another_vllm_or_none(folder, monkeypatch, installed, message):
    def version(name):
        if installed is None:
            raise metadata.PackageNotFoundError(name)
        return installed

    monkeypatch.setattr(metadata, "version", version)
    assert message in invoke(folder).error


def test_help_imports_no_torch():
    script = "import sys; sys.modules.update(torch=None, vllm=None); from vllm_ck_moe.cli import app; app()"
    result = subprocess.run([sys.executable, "-c", script, "check", "--help"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--gpu NAME" in result.stdout


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_fits_its_config_before_and_after_packing(tmp_path, layout):
    source = write(tmp_path / "source", layout)
    convert(source, tmp_path / "packed", pack=True)
    for model in (find_model(str(source)), find_model(str(tmp_path / "packed"))):
        assert find_misfit(model, None, {"model.layers.1.mlp.experts": False}) is None
        assert find_misfit(model, None, {"model.layers.1.mlp.experts": True}).endswith("builds that layer quantized")


def test_a_config_of_other_sizes_is_a_misfit(folder):
    edit_json(folder / "config.json", moe_intermediate_size=48)
    assert "but qwen3_moe with this config has [" in find_misfit(str(folder), None, {})


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda path: path.unlink(), "is missing"), (lambda path: path.write_bytes(LFS_POINTER), "git lfs pull")],
)
def test_weights_that_have_not_arrived_are_not_judged(folder, damage, message):
    damage(folder / "model-00002-of-00002.safetensors")
    with pytest.raises(NotCompared, match=message):
        find_misfit(str(folder), None, {})


@pytest.mark.parametrize(("status", "message"), [(401, "answers 401"), (403, "answers 403"), (503, "your connection")])
def test_a_refusal_by_hugging_face_is_not_blamed_on_the_network(monkeypatch, status, message):
    def download(name, file, revision):
        response = httpx.Response(status, request=httpx.Request("HEAD", "http://hub.invalid"))
        raise LocalEntryNotFoundError("check your connection") from HfHubHTTPError("no", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert message in invoke("owner/model").error


def test_of_a_hugging_face_name_only_the_config_and_the_headers_are_fetched(tmp_path, monkeypatch):
    remote, fetched = write(tmp_path / "remote"), []

    def download(name, file, revision):
        fetched.append((name, file, revision))
        return shutil.copy(remote / file, tmp_path)

    def headers(name, revision):
        tensors = {
            each.name: SimpleNamespace(dtype=each.dtype, shape=list(each.shape), data_offsets=(0, each.size))
            for each in Shard.read(remote / "model.safetensors").tensors
            if "layers.1.mlp.experts.2.down" not in each.name
        }
        return SimpleNamespace(files_metadata={"model.safetensors": SimpleNamespace(tensors=tensors)})

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", headers)
    assert find_misfit("owner/model", "v2", {}) == "model.layers.1.mlp.experts.2.down_proj.weight is missing"
    assert fetched == [("owner/model", "config.json", "v2")]
