"""The plugin off, on, off again and then packed, over one torch.compile cache."""

import pytest

from tests.life.fleet import EAGER, SWITCHES

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("fleet")]


@pytest.mark.parametrize("name", SWITCHES)
def test_a_start_reuses_only_what_the_same_settings_compiled(fleet, name):
    reuses = name == "off-again"
    assert fleet.switches[name].result("start") == {"compiled": int(not reuses), "loaded": int(reuses)}


@pytest.mark.parametrize("name", SWITCHES)
def test_our_kernels_run_only_when_on(fleet, name):
    engine, on = fleet.switches[name], SWITCHES[name][0] != "off"
    token_counts = engine.result("B")["eager"]
    assert [bool(token_counts[batch]) for batch in EAGER] == len(EAGER) * [on]
    assert ("ck-moe runs 2 of 2 MoE layers" in engine.log) == on
    assert ("2 in 12 bits" in engine.log) == (name == "packed")


@pytest.mark.parametrize("name", ["on", "off-again", "packed"])
def test_a_run_equals_its_cold_cache_run(fleet, name):
    mode, format = SWITCHES[name]
    cold = fleet.switches["off"] if mode == "off" else fleet.lives[format]
    assert cold.result("start") == {"compiled": 1, "loaded": 0}
    assert fleet.switches[name].answers("B") == cold.answers("B")


def test_equal_answers_mean_the_same_kernels(fleet):
    """Ours and stock round differently, in every batch."""
    ours, stock = (fleet.switches[name].answers("B") for name in ("on", "off"))
    assert [batch for batch in ours if ours[batch] == stock[batch]] == []
