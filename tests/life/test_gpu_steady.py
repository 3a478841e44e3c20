"""Once a server is ready, no kernel of ours compiles and the workspace stays as it is."""

import pytest

from tests.life.fleet import CAPTURED, EAGER, REPLAYED, SWEPT
from tests.life.models import FORMATS, GPU_OPTIONS

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("fleet"), pytest.mark.parametrize("format", FORMATS)]

MOST = GPU_OPTIONS["max_num_batched_tokens"]


def test_small_batches_replay_graphs_and_large_ones_call_our_layer(fleet, format):
    token_counts = fleet.lives[format].result("A")["eager"]
    assert token_counts == {batch: [] for batch in REPLAYED} | {
        batch: [sum(map(len, prompts))] for batch, (prompts, _) in EAGER.items()
    }
    assert FORMATS[format] in fleet.lives[format].log


def test_every_token_count_survives_a_jit_monitor_that_raises(fleet, format):
    engine = fleet.lives[format]
    sweep = engine.result("sweep")
    assert {*range(1, SWEPT + 1), MOST - 1, MOST} <= set(sweep["counts"])
    assert sweep["eager"] == [count for count in sweep["counts"] if count > max(CAPTURED)]
    assert "JIT compilation during inference" in engine.result("late kernel")["message"]


def test_the_workspace_neither_grows_nor_moves(fleet, format):
    sweep = fleet.lives[format].result("sweep")
    before, after = sweep["workspaces"]
    assert sweep["locked"]
    assert before == after


def test_no_step_needs_more_memory_than_profiling_saw(fleet, format):
    passing = fleet.lives[format].result("sweep")["bytes"]
    print(f"{format}: bytes in passing use: {passing}")
    assert 0 < passing["sweep"] <= passing["profiling"]


def test_graphs_replay_the_same_after_the_largest_batch_and_poisoned_memory(fleet, format):
    assert fleet.lives[format].answers("poison") == fleet.lives[format].answers("A")
