import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ck_moe
from ck_moe import reference
from ck_moe.scratch import Scratch
from ck_moe.sort import SortBuffers, sort_into
from tests.kernels.layers import Poisoned, examples
from tests.kernels.plans import SORT_EDGES

TILE = 16


def as_tiles(result, tile):
    """The kernel's packed result in the reference's form: slots padded with -1, and each tile's expert."""
    experts, starts, counts = result.tiles[: result.live_tiles.item()].long().unbind(1)
    lane = torch.arange(tile, device=starts.device)
    live = lane < counts[:, None]
    return torch.where(live, result.slots.long()[(starts[:, None] + lane) * live], -1), experts


def check(ids, experts, tile=TILE, expert_map=None):
    weights = torch.rand(ids.shape).to(ids.device)
    result = ck_moe.sort_slots(ids, experts, tile, expert_map, weights)
    slots, owners = as_tiles(result, tile)
    torch.testing.assert_close((slots, owners), reference.sort_slots(ids, experts, tile, expert_map))
    placed = slots[slots >= 0]
    assert torch.equal(result.weights[: len(placed)], weights.flatten()[placed])
    return slots, owners


def random_ids(tokens, top_k, low, high, device):
    return torch.randint(low, high, (tokens, top_k), dtype=torch.int32).to(device)


def test_ids_out_of_range_are_left_out(device):
    ids = torch.tensor([[0, 1], [-1, -1], [2, -1], [8, 3], [1, -7]], dtype=torch.int32, device=device)
    slots, owners = check(ids, 8)
    assert owners.tolist() == [0, 1, 2, 3]
    assert slots[:, :2].tolist() == [[0, -1], [1, 8], [4, -1], [7, -1]]


def test_wide_ids_do_not_wrap_into_range(device):
    _, owners = check(torch.tensor([[2**32 + 1, 2], [-(2**32) + 3, 2**31]], device=device), 8)
    assert owners.tolist() == [2]


@pytest.mark.parametrize("tokens", [0, 5, SORT_EDGES[-1]])
def test_no_live_slot_gives_no_tile(device, tokens):
    assert len(check(torch.full((tokens, 2), -1, dtype=torch.int32, device=device), 8)[1]) == 0


@pytest.mark.parametrize(
    ("ids", "padded"),
    [([7] * 17, 32), (list(range(8)), 128), (list(range(8)) * 17, 256), (list(range(8)) * 513, 8 * 528)],
    ids=["all-to-one", "one-each", "17-each", "513-each"],
)
def test_worst_case_padding_stays_inside_poisoned_buffers(device, ids, padded):
    ids = torch.tensor(ids, dtype=torch.int32, device=device)[:, None]
    sizing = Scratch(torch.device("meta"))
    SortBuffers.take(sizing, len(ids), 8, TILE)
    memory = Poisoned(sizing.used, device)
    buffers = SortBuffers.take(Scratch(device, memory.bytes), len(ids), 8, TILE)
    result = sort_into(buffers, ids, torch.ones(ids.shape, device=device), None, 8, TILE)
    assert result.live_tiles.item() * TILE == padded <= len(result.tiles) * TILE
    slots, _ = as_tiles(result, TILE)
    assert sorted(slots[slots >= 0].tolist()) == list(range(len(ids)))
    memory.assert_guards_intact()


@pytest.mark.parametrize("slots", [1, *(edge + step for edge in SORT_EDGES for step in (-1, 0, 1))])
def test_around_each_switch_of_kernel(device, slots):
    check(random_ids(slots, 1, -1, 9, device), 8)


@pytest.mark.parametrize("experts", [1, 60, 257, 1024])
@pytest.mark.parametrize("tokens", [33, SORT_EDGES[-1] // 9 + 1])
def test_any_expert_count(device, experts, tokens):
    check(random_ids(tokens, 9, 0, experts, device), experts)


@pytest.mark.parametrize("tokens", [40, SORT_EDGES[-1] // 2 + 1])
def test_expert_map_renames_and_drops(device, tokens):
    expert_map = torch.tensor([-1, 2, -1, -1, 0, -1, 1, -1, -1, -1], dtype=torch.int32, device=device)
    _, owners = check(random_ids(tokens, 2, -1, 12, device), 3, expert_map=expert_map)
    assert set(owners.tolist()) == {0, 1, 2}


def test_strided_ids(device):
    check(random_ids(30, 5, 0, 8, device)[1:, 1:4], 8)


def test_more_chunks_than_one_scan_step(device):
    check(random_ids(33_000, 2, -1, 8, device), 8)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "experts"), [(131_073, 257), (2**21 + 1, 8)], ids=["131073", "past-2^24-slots"])
def test_huge_batches(device, tokens, experts):
    check(random_ids(tokens, 8, -1, experts, device), experts)


@examples(30)
@given(st.lists(st.integers(-2, 9), max_size=300), st.sampled_from([16, 128]))
def test_any_ids_match_reference(device, ids, tile):
    check(torch.tensor(ids, dtype=torch.int32, device=device)[:, None], 8, tile)


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("weights must be bfloat16", lambda ids: {"weights": ids}),
        ("weights must be bfloat16", lambda ids: {"weights": ids.double()}),
        ("weights must have", lambda ids: {"weights": ids.to("meta", torch.float32)}),
        ("num_experts", lambda ids: {"num_experts": 8.0}),
        ("tile", lambda ids: {"tile": 2**31}),
    ],
)
def test_arguments_of_the_wrong_kind(device, message, arguments):
    ids = random_ids(2, 2, 0, 8, device)
    with pytest.raises(ValueError, match=message):
        ck_moe.sort_slots(ids, **{"num_experts": 8, "tile": TILE} | arguments(ids))
