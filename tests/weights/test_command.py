"""The three commands as a user meets them."""

import json
import shutil
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import huggingface_hub
import pytest
from typer.testing import CliRunner

from tests.weights.checkpoints import contents, edit_json, flip_byte
from vllm_ck_moe.cli import app


def _run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_there_and_back(source, tmp_path):
    converted, back = tmp_path / "[red]converted", tmp_path / "back"
    assert "Disk needed" in _run("convert", source, converted, "--dry-run").stdout
    assert f"Wrote {converted}" in _run("convert", source, converted, "--pack").stdout
    report = json.loads(_run("verify", converted, "--against", source, "--json").stdout)
    assert (report["packed"], report["tensors"], sum(kind["count"] for kind in report["matrices"])) == (True, 23, 18)
    assert _run("revert", converted, back).exit_code == 0
    assert contents(back) == contents(source)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convert {0}/nowhere {0}/new", "nowhere is no folder"),
        ("convert {0}/source/config.json {0}/new", "is not a folder"),
        ("convert {0}/source {0}/packed", "exists already"),
        ("convert {0}/source {0}/packed/config.json/new", "Not a directory"),
        ("convert {0}/packed {0}/new", "converted already"),
        ("revert {0}/source {0}/new", "is not converted"),
        ("verify {0}/packed --against {0}/source --json", "is damaged"),
    ],
)
def test_a_mistake_gets_one_line(packed, tmp_path, arguments, message):
    flip_byte(packed / "model-00001-of-00003.safetensors", -1)
    result = _run(*(word.format(tmp_path) for word in arguments.split()))
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_help_needs_no_torch_and_converting_no_vllm(source, target):
    script = """
import sys
sys.modules.update(vllm=None, transformers=None, safetensors=None)
from vllm_ck_moe.cli import app
app(["convert", "--help"], standalone_mode=False)
assert "torch" not in sys.modules
app(["convert", "--pack", *sys.argv[1:]])
"""
    subprocess.run([sys.executable, "-c", script, source, target], check=True)
    assert (target / "config.json").exists()


@pytest.fixture
def cache(source, tmp_path, monkeypatch):
    """The hub's client, with `source` as its one repository."""
    cache = tmp_path / "cache"
    cache.mkdir()
    (source / "consolidated.safetensors").write_text("a second copy")

    def hf_hub_download(name, filename, revision):
        return shutil.copy(source / filename, cache)

    def snapshot_download(name, dry_run=False, ignore_patterns=(), **_):
        if name != "owner/model":
            raise RuntimeError("404 Client Error\n\nand much more")
        if not dry_run:
            return shutil.copytree(source, cache, ignore=shutil.ignore_patterns(*ignore_patterns), dirs_exist_ok=True)
        return [
            SimpleNamespace(
                filename=each, file_size=len(data), commit_hash="0", will_download=not (cache / each).exists()
            )
            for each, data in contents(source).items()
        ]

    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return cache


def test_a_hugging_face_name(source, cache, target):
    plan = json.loads(_run("convert", "owner/model", target, "--dry-run", "--json").stdout)
    assert list(contents(cache)) == ["config.json"]
    report = json.loads(_run("convert", "owner/model", target, "--json").stdout)
    assert plan["download_bytes"] == report["source_bytes"] == sum(map(len, contents(cache).values()))
    assert report["left_out"] == ["consolidated.safetensors"]
    assert _run("verify", target, "--against", "owner/model").exit_code == 0


def test_a_name_in_the_cache_needs_no_network(cache, target, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: True)
    assert _run("convert", "owner/model", target).exit_code == 0


def test_a_hugging_face_name_is_refused_before_its_weights_are_fetched(source, cache, target):
    edit_json(source / "config.json", model_type="dbrx")
    assert "dbrx" in _run("convert", "owner/model", target).stderr
    assert list(contents(cache)) == ["config.json"]
    assert _run("convert", "owner/other", target).stderr.endswith("Hugging Face: 404 Client Error\n")


def test_version():
    assert _run("--version").stdout == f"vllm-ck-moe {metadata.version('vllm-ck-moe')}\n"
