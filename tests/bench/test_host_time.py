"""The host timer, on a clock that only the calls advance."""

import pytest

from vllm_ck_moe.bench import host_time


@pytest.fixture
def call(monkeypatch):
    """Makes a call that takes each of the given microseconds in turn, and then the last one again."""
    spent = []
    monkeypatch.setattr(host_time, "perf_counter", lambda: sum(spent) / 1e6)
    monkeypatch.setattr("torch.cuda.synchronize", lambda: spent.append(1e6))

    def taking(*times):
        def run():
            spent.append(times[min(run.count, len(times) - 1)])
            run.count += 1

        run.count = 0
        return run

    return taking


def test_each_side_gets_its_median_without_the_waits(call):
    assert host_time.median_host_us([call(50, 20, 900, 20), call(70)], 10) == pytest.approx([20, 70])


def test_the_first_round_is_left_out(call):
    assert host_time.median_host_us([call(90_000, 20)], 10) == pytest.approx([20])


@pytest.mark.parametrize(("host_us", "gpu_us", "rounds"), [(50, 10, 20), (7000, 10, 5), (50, 7000, 4), (50, 40_000, 2)])
def test_rounds_end_with_the_budget_on_either_processor(call, host_us, gpu_us, rounds):
    counted = call(host_us)
    host_time.median_host_us([counted], gpu_us)
    assert counted.count == rounds
