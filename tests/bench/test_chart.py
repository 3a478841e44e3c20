"""The chart shows each cell where its figures put it."""

import math
import random

import pytest

from vllm_ck_moe.bench.chart import draw
from vllm_ck_moe.bench.results import Cell


@pytest.mark.parametrize("seed", range(3))
def test_each_cell_is_in_view_and_each_loss_is_marked(seed):
    rng = random.Random(seed)
    names, counts = [f"layer {n}" for n in range(rng.randint(1, 6))], sorted(rng.sample(range(1, 20000), 12))
    cells = [
        Cell(name, routing, tokens, ours_us=rng.uniform(2, 30), stock_us=10.0, floor_us=rng.uniform(1, 2))
        if rng.random() < 0.9
        else Cell(name, routing, tokens, failure="wrong result")
        for name in names
        for routing in ("uniform", "skewed")
        for tokens in counts
    ]
    for name, panel in zip(names, draw(cells, {}).axes, strict=True):
        assert panel.get_title().startswith(f"{name}\n")
        lines = {
            line.get_label(): {(x, y) for x, y in line.get_xydata() if not math.isnan(y)} for line in panel.get_lines()
        }
        timed = [cell for cell in cells if cell.shape == name and not cell.failure]
        for routing in ("uniform", "skewed"):
            chosen = [cell for cell in timed if cell.routing == routing]
            assert lines[f"ck-moe, {routing} routing"] == {(cell.tokens, 10 / cell.ours_us) for cell in chosen}
            assert lines[f"at the hardware's floor, {routing}"] == {
                (cell.tokens, 10 / cell.floor_us) for cell in chosen
            }
        assert lines["slower than stock"] == {(cell.tokens, cell.speedup) for cell in timed if cell.ours_us > 10}
        (left, right), (bottom, top) = panel.get_xlim(), panel.get_ylim()
        assert all(left < cell.tokens < right and bottom < cell.speedup < top for cell in timed)
