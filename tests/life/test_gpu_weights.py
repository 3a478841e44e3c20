"""Reloading and sleeping under captured CUDA graphs. Equal means every log-probability, bit for bit."""

import pytest

from tests.life.fleet import SLEEPS
from tests.life.models import FORMATS

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("fleet"), pytest.mark.parametrize("format", FORMATS)]


def test_a_reload_equals_a_fresh_load(fleet, format):
    engine = fleet.lives[format]
    assert engine.answers("B") == fleet.fresh[format].answers("B") != engine.answers("A")


def test_reloading_the_first_weights_restores_all(fleet, format):
    first, second, again = (fleet.lives[format].result(name) for name in ("A", "B", "A again"))
    assert again == first
    assert (second["addresses"], second["eager"]) == (first["addresses"], first["eager"])


@pytest.mark.parametrize(("level", "cycle"), SLEEPS)
def test_waking_restores_all(fleet, format, level, cycle):
    before, woken = (fleet.lives[format].result(name) for name in ("A", f"sleep {level}.{cycle}"))
    assert set(woken.pop("released")) == {True}
    assert all(woken.pop("copied")) == (level == 1)
    assert woken == before
