"""The tiles that the Hopper flatmm walks, which the interpreter can check though it cannot run that kernel."""

import itertools

import torch
from hypothesis import example, given
from hypothesis import strategies as st

from ck_moe.scratch import Scratch
from ck_moe.tile_table import TileTable, tile_counts, tile_ids
from tests.kernels.layers import POISON, examples


def written(fill, most, device):
    table = TileTable.take(Scratch(device), most)
    for tensor in table:
        tensor.fill_(POISON)
    fill(table)
    assert table.claimed.tolist() == [0, 0]
    assert (table.tiles[table.live_tiles.item() :] == POISON).all()
    return table.tiles[: table.live_tiles.item()].tolist()


@given(st.lists(st.tuples(st.integers(-2, 4), st.integers(1, 200)), min_size=1, max_size=8))
@example([(run % 5 - 1, 100 + run) for run in range(70)])
@examples(10)
def test_each_run_of_ids_is_cut_at_multiples_of_128(device, runs):
    ids = [group for group, length in runs for _ in range(length)]
    pieces = itertools.groupby(range(len(ids)), lambda row: (ids[row], row // 128))
    expected = [[group, *(lambda r: (r[0], len(r)))(list(rows))] for (group, _), rows in pieces if 0 <= group < 4]
    given_ids = torch.tensor(ids, dtype=torch.int32, device=device)
    assert written(lambda table: tile_ids(table, given_ids, 4), len(ids), device) == expected


@given(st.lists(st.integers(-5, 400), min_size=1, max_size=40))
@examples(10)
def test_each_count_is_cut_into_tiles(device, counts):
    live = [min(count, 300) for count in counts]
    expected = [[g, 300 * g + row, min(128, n - row)] for g, n in enumerate(live) for row in range(0, n, 128)]
    given_counts = torch.tensor(counts, dtype=torch.int32, device=device)
    assert written(lambda table: tile_counts(table, given_counts, 300, 128), 3 * len(counts), device) == expected
