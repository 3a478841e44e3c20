"""`revert` and `verify` notice what happened to a converted folder, and stored folders keep opening."""

import hashlib
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ck_moe_weights import panels, revert, undo, verify
from ck_moe_weights.folder import read_marker
from tests.weights.checkpoints import contents, edit_json, flip_byte, same_bytes, tensors_of

SHARD = "model-00002-of-00003.safetensors"
JOURNAL = undo.journal_name(SHARD)
GOLDEN = Path(__file__).with_name("version1")


def _edit_marker(folder, **changes):
    edit_json(folder / "config.json", ck_moe=json.loads((folder / "config.json").read_text())["ck_moe"] | changes)


def _rename_tensor(folder):
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes().replace(b"experts.2", b"experts.7", 1))


DAMAGE = {
    "weight": (lambda folder: flip_byte(folder / SHARD, -100), rf"experts\.2\.\w+\.weight in .*{SHARD} is damaged"),
    "rounded-bits": (lambda folder: flip_byte(folder / JOURNAL, -1), f"its record in .*{JOURNAL}"),
    "short-journal": (
        lambda folder: (folder / JOURNAL).write_bytes((folder / JOURNAL).read_bytes()[:-3]),
        f"{JOURNAL} is damaged or cut short",
    ),
    "no-journal": (lambda folder: (folder / JOURNAL).unlink(), f"{JOURNAL} is missing"),
    "no-undo": (lambda folder: shutil.rmtree(folder / undo.FOLDER), f"{undo.FOLDER} is missing; .* turned back"),
    "manifest": (lambda folder: edit_json(folder / undo.MANIFEST, piece_bytes=1), "manifest is damaged"),
    "old-config": (lambda folder: flip_byte(folder / undo.CONFIG, 20), f"{undo.CONFIG} is damaged"),
    "marker": (lambda folder: _edit_marker(folder, packed=False), "config.json was changed"),
    "newer": (lambda folder: _edit_marker(folder, version=2), "format 2.*upgrade vllm-ck-moe"),
    "no-marker": (lambda folder: edit_json(folder / "config.json", ck_moe=None), "is not converted"),
    "header": (_rename_tensor, SHARD),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_named_and_nothing_is_written(source, packed, target, case):
    damage, message = DAMAGE[case]
    damage(packed)
    with pytest.raises(ValueError, match=message):
        verify(packed, source)
    with pytest.raises(ValueError, match=message):
        revert(packed, target)
    assert sorted(target.parent.iterdir()) == [packed, source]


@pytest.mark.parametrize("name", [SHARD, JOURNAL, undo.MANIFEST])
def test_no_flipped_bit_passes(source, packed, name):
    size = (packed / name).stat().st_size
    for offset in random.Random(0).sample(range(min(size, 1500)), 20) + random.Random(0).sample(range(size), 20):
        flip_byte(packed / name, offset)
        with pytest.raises(ValueError, match=r"packed"):
            verify(packed, source)
        flip_byte(packed / name, offset)
    verify(packed, source)


def _add_tensor(source):
    save_file(load_file(source / SHARD) | {"added": torch.zeros(1, dtype=torch.uint8)}, source / SHARD)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda source: flip_byte(source / SHARD, -100), r"experts\.2\.\w+\.weight differs"),
        (lambda source: flip_byte(source / "tokenizer.json", 3), "tokenizer.json differs"),
        (lambda source: edit_json(source / "config.json", rope_theta=5), "config.json differs"),
        (lambda source: (source / "chat_template.jinja").touch(), "chat_template.jinja is in only one"),
        (_add_tensor, "added differs"),
    ],
)
def test_verify_notices_another_source(source, packed, change, message):
    change(source)
    with pytest.raises(ValueError, match=message):
        verify(packed, source)


def test_verify_notices_weights_that_would_bypass_the_converted_ones(source, packed):
    shutil.copy(source / SHARD, packed / "consolidated.safetensors")
    with pytest.raises(ValueError, match=r"consolidated\.safetensors in place of"):
        verify(packed, source)


def test_verify_with_its_folders_mixed_up(source, packed):
    with pytest.raises(ValueError, match="source is not converted"):
        verify(source, packed)
    with pytest.raises(ValueError, match="is converted too"):
        verify(packed, packed)


@pytest.mark.parametrize(
    ("name", "source_digest"),
    [
        ("packed", "f1b633b1e6f0c207cb2eeae65c4491f7fc6223de1ae9e391cc8f195b958a998b"),
        ("shuffled", "c4d3b70779c465523c6be41cc0f0916cf3afaa6f40a7dd10b0a871a3219cea47"),
        ("blocks", "6792780a618eac69394855d5d09525b46e3eb9d0c07160e159886c61d8ba09b1"),
    ],
)
def test_folders_of_version_1_still_open(target, name, source_digest):
    """These files were written by the first release of the format. Never write them again."""
    revert(GOLDEN / name, target)
    files = contents(target)
    assert hashlib.sha256(files["config.json"] + files["model.safetensors"]).hexdigest() == source_digest

    marker, plain, stored = read_marker(GOLDEN / name), tensors_of(target), tensors_of(GOLDEN / name)
    matrices = {each: matrix for each in stored if (matrix := marker.classify(each, stored[each].shape))}
    assert len(matrices) == 2
    assert all(same_bytes(panels.store(matrix, plain[each]), stored[each]) for each, matrix in matrices.items())
