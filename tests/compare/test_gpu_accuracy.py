"""A trained model over HTTP, with torch.compile and CUDA graphs: the plugin passes, and a wrong one does not."""

import json
import subprocess
import time

import pytest
import torch

from tests.compare.fleet import COMMAND, FAULTS, SOURCES, Fleet
from tests.compare.trained import Model, standard_library_text
from tests.plugin.logs import assert_ran_warmed_up
from vllm_ck_moe.compare.report import Report
from vllm_ck_moe.compare.scoring import PASSAGE_TOKENS, PHASES
from vllm_ck_moe.compare.verdict import Gap, judge
from vllm_ck_moe.console import plain_console

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("fleet")]

STEPS = 500
SUMMARIES = {"bf16": "256, bfloat16;", "12-bit": "2 in 12 bits", "fp8": "fp8 weights", "int4": "int4 weights"}
# The command's own servers take the converted bf16 folder.
SERVED = {**{name: name for name in SOURCES}, **{f"{name}-converted": name for name in SOURCES if name != "bf16"}}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, device):
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        start = time.monotonic()
        model = Model.untrained(device).train(STEPS)
        print(f"trained in {time.monotonic() - start:.1f} s")
        fleet.start(model)
        yield fleet


def _judged(stock, plugin, second_stock=None):
    verdict = judge(stock, plugin, second_stock)
    Report(verdict, layers="-").show(plain_console())
    return verdict


def test_the_model_predicts_and_its_clamp_and_every_expert_matter(fleet):
    model = fleet.exact["bf16"]
    tokens = standard_library_text().unfold(0, PASSAGE_TOKENS, 500_000).long()
    with torch.no_grad():
        perplexity = model.loss(tokens).exp().item()
    print(f"perplexity {perplexity:.2f}; clamped {model.clamped}; loads {model.loads}")
    assert perplexity < 8  # of 256 for a guess, and about 25 from the bytes' frequencies
    assert all(share > 0.05 for share in model.clamped.values())
    assert all(loads.min() > 0 for loads in model.loads.values())


@pytest.mark.parametrize(("name", "format"), SERVED.items(), ids=list(SERVED))
def test_the_plugin_passes(fleet, name, format):
    stock = f"stock-{SOURCES[format]}"
    assert _judged(fleet[stock], fleet[name]).passed
    log = fleet.servers[name].log
    assert_ran_warmed_up(log)
    assert SUMMARIES[format] in log
    assert ("reading a converted checkpoint" in log) == name.endswith("converted")
    assert "torch.compile took" in log
    assert "Graph capturing finished" in log
    assert "ck-moe runs" not in fleet.servers[stock].log


@pytest.mark.parametrize(("name", "format"), SERVED.items(), ids=list(SERVED))
def test_the_plugin_is_as_close_to_float32_as_stock(fleet, name, format):
    ours, stock = fleet[name], fleet[f"stock-{SOURCES[format]}"]
    exact = fleet.exact[SOURCES[format]].scores(ours.passages)
    gaps = {phase: [Gap.between(exact, side.phases[phase]).mean for side in (ours, stock)] for phase in PHASES}
    print(f"{name}: mean gaps to float32, of ck-moe and of stock: {gaps}")
    assert all(our_gap <= 1.5 * stock_gap for our_gap, stock_gap in gaps.values())


def test_the_second_floor_is_of_the_size_of_the_first(fleet):
    for phase in _judged(fleet["stock-fp8"], fleet["fp8"], fleet["eager-fp8"]).phases.values():
        assert phase.plugin.mean <= 2 * phase.second_stock.mean
        assert phase.second_stock.mean <= 3 * phase.batching.mean


def test_a_dropped_clamp_is_caught_over_the_widest_floor(fleet):
    verdict = _judged(fleet["stock-fp8"], fleet["fp8-unclamped"], fleet["eager-fp8"])
    assert not any(phase.passed for phase in verdict.phases.values())
    assert_ran_warmed_up(fleet.servers["fp8-unclamped"].log)


@pytest.mark.parametrize("format", SOURCES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(fleet, format, fault):
    second_stock = fleet["eager-fp8"] if format == "fp8" else None
    phases = _judged(fleet[f"stock-{SOURCES[format]}"], fleet[format, fault], second_stock).phases
    assert not phases["decode"].passed
    # Only a decode step replays the small graphs.
    assert phases["prefill"].passed == (fault == "doubled-in-small-graphs")


def test_the_command_passes_on_servers_of_its_own(fleet):
    output, errors = fleet.command.communicate(timeout=600)
    print(output, errors)
    assert fleet.command.returncode == 0
    assert json.loads(output)["layers"] == "ck-moe runs 2 of 2 MoE layers"
    log = (fleet.folder / "command" / "plugin.log").read_text()
    assert_ran_warmed_up(log)
    assert "reading a converted checkpoint" in log


@pytest.mark.parametrize(
    ("stock", "plugin", "status"),
    [("stock-int4", "int4-converted", 0), ("stock-fp8", "fp8-unclamped", 1), ("stock-bf16", "stock-bf16", 2)],
)
def test_the_command_judges_running_servers(fleet, stock, plugin, status):
    assert fleet[stock].passages == fleet[plugin].passages  # and both are idle now
    urls = ["--stock-url", fleet.servers[stock].url, "--plugin-url", fleet.servers[plugin].url]
    result = subprocess.run([*COMMAND, *urls], capture_output=True, text=True)
    print(result.stdout, result.stderr)
    assert result.returncode == status
    assert ("they run the same kernels" in result.stderr) == (status == 2)
