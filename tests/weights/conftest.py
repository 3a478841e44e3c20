import pytest

from ck_moe_weights import convert, pieces
from tests.weights import checkpoints


@pytest.fixture
def small_pieces(monkeypatch):
    """Even tiny tensors are then cut into several pieces, and transposed ones into strips."""
    monkeypatch.setattr(pieces, "PIECE_BYTES", 512)
    monkeypatch.setattr(pieces, "_MAPPED_BYTES", 1000)


@pytest.fixture
def source(tmp_path):
    return checkpoints.write(tmp_path / "source", shards=3)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


@pytest.fixture
def packed(source, tmp_path):
    convert(source, tmp_path / "packed", pack=True)
    return tmp_path / "packed"
