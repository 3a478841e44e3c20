"""A reader written from docs/format.md alone, with none of the product's code, on the stored folders of version 1."""

import itertools
import json
import math
import re
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from xxhash import xxh3_64_intdigest

from ck_moe_weights import revert

GOLDEN = Path(__file__).with_name("version1")


def _open(name, target):
    """Each matrix's entry in the marker, with its stored and its plain tensor."""
    revert(GOLDEN / name, target)
    entries = {
        each["pattern"]: each for each in json.loads((GOLDEN / name / "config.json").read_text())["ck_moe"]["matrices"]
    }
    stored, plain = (load_file(folder / "model.safetensors") for folder in (GOLDEN / name, target))
    patterns = {tensor: re.sub(r"\.\d+\.", ".*.", tensor) for tensor in sorted(stored)}
    found = [(entries[each], stored[tensor], plain[tensor]) for tensor, each in patterns.items() if each in entries]
    assert len(found) == 2
    return found


@pytest.mark.parametrize("name", ["shuffled", "blocks"])
def test_shuffled_tensors(name, target):
    for entry, stored, plain in _open(name, target):
        experts, rows, columns = plain.flatten(2).shape
        tile = math.gcd(columns, 32)
        assert stored.shape == (experts, math.ceil(rows / 16), 16 * columns + 8 * (len(entry["shape"]) == 4))
        r, c = torch.arange(rows)[:, None], torch.arange(columns)
        assert torch.equal(stored[:, r // 16, c // tile * 16 * tile + r % 16 * tile + c % tile], plain.flatten(2))


def test_packed_tensors_and_their_records(target):
    found = _open("packed", target)
    journal = (GOLDEN / "packed/ck_moe_undo/model.safetensors.undo").read_bytes()
    at = 8 + int.from_bytes(journal[:8], "little") + 2 * 20  # past the header, and the two pieces of a plain tensor
    piece_bytes = json.loads((GOLDEN / "packed/ck_moe_undo/manifest").read_text())["piece_bytes"]
    for entry, stored, plain in found:
        experts, depth, rows = entry["shape"]
        step = max(1, 8 * piece_bytes // (32 * depth))
        for expert, first in itertools.product(range(experts), range(0, stored.shape[1], step)):
            panels = stored[expert, first : first + step]
            low, high, shifts = (each.int() for each in panels.split([16 * depth, 8 * depth, 16], 1))
            codes = (low | torch.stack([high & 15, high >> 4], -1).flatten(1) << 8).view(-1, depth)
            small = ((codes & 0x800) << 4 | codes & 0x7FF).short().view(torch.bfloat16)
            weights = (small.double() * 2 ** shifts.view(-1, 1).double()).bfloat16()[: rows - 16 * first]

            plain_sum, stored_sum, count = struct.unpack_from("<QQI", journal, at)
            entries = journal[at + 20 : at + 20 + 6 * count]
            assert stored_sum == xxh3_64_intdigest(entries + journal[at : at + 8], xxh3_64_intdigest(panels.numpy()))
            for position, bits in struct.iter_unpack("<Ih", entries):
                weights.view(torch.int16).view(-1)[position] = bits
            assert torch.equal(weights.T, plain[expert, :, 16 * first : 16 * (first + step)])
            assert plain_sum == xxh3_64_intdigest(weights.T.contiguous().view(torch.int16).numpy())
            at += 20 + 6 * count
    assert at == len(journal)
