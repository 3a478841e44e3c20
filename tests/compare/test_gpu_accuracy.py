"""A trained model over HTTP, with torch.compile and CUDA graphs: the plugin passes, and a wrong one does not."""

import json
import time

import pytest
import torch

from tests.compare.fleet import FAULTS, SOURCES, Fleet
from tests.compare.trained import Model, standard_library_text
from vllm_ck_moe.compare.report import Report
from vllm_ck_moe.compare.scoring import PASSAGE_TOKENS, PHASES
from vllm_ck_moe.compare.verdict import Gap, judge
from vllm_ck_moe.console import plain_console

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("fleet")]

STEPS = 300
SUMMARIES = {"bf16": "256, bfloat16;", "12-bit": "2 in 12 bits", "fp8": "fp8 weights", "int4": "int4 weights"}
# The command's own servers take the converted bf16 folder.
SERVED = {**{name: name for name in SOURCES}, **{f"{name}-converted": name for name in SOURCES if name != "bf16"}}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, device):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # More would fight the servers for cores.
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.callback(torch.set_num_threads, threads)
        start = time.monotonic()
        model = Model.untrained(device).train(STEPS)
        print(f"trained in {time.monotonic() - start:.1f} s")
        fleet.start(model)
        yield fleet


def _judged(fleet, format, plugin):
    """Over both floors, as the command judges a server that it started."""
    verdict = judge(fleet.scores(f"stock-{SOURCES[format]}"), plugin, fleet.scores(f"eager-{SOURCES[format]}"))
    Report(verdict, layers=format).show(plain_console())
    return verdict


def _assert_our_kernels_ran_compiled_and_in_graphs(log):
    assert "ck-moe runs 2 of 2 MoE layers" in log
    assert "ck-moe routing and experts, fused" in log
    assert "ck-moe warmed up its kernels" in log  # logged from inside the layer's forward pass
    assert "torch.compile took" in log
    assert "Graph capturing finished" in log


def test_the_model_predicts_and_its_clamp_and_every_expert_matter(fleet):
    model = fleet.exact["bf16"]
    tokens = standard_library_text().unfold(0, PASSAGE_TOKENS, 500_000).long()
    with torch.no_grad():
        perplexity = model.loss(tokens).exp().item()
    print(f"perplexity {perplexity:.2f}; clamped {model.clamped}; loads {model.loads}")
    assert perplexity < 8  # 256 for a guess
    assert all(share > 0.05 for share in model.clamped.values())
    assert all(loads.min() > 0 for loads in model.loads.values())


@pytest.mark.parametrize(("name", "format"), SERVED.items(), ids=list(SERVED))
def test_the_plugin_passes(fleet, name, format):
    assert _judged(fleet, format, fleet.scores(name)).passed
    log = fleet.servers[name].log
    _assert_our_kernels_ran_compiled_and_in_graphs(log)
    assert SUMMARIES[format] in log
    assert ("reading a converted checkpoint" in log) == name.endswith("converted")
    assert "ck-moe runs" not in fleet.servers[f"stock-{SOURCES[format]}"].log


@pytest.mark.parametrize(("name", "format"), SERVED.items(), ids=list(SERVED))
def test_the_plugin_is_as_close_to_float32_as_stock(fleet, name, format):
    ours, stock = fleet.scores(name), fleet.scores(f"stock-{SOURCES[format]}")
    exact = fleet.exact[SOURCES[format]].scores(ours.passages)
    gaps = {phase: [Gap.between(exact, side.phases[phase]).mean for side in (ours, stock)] for phase in PHASES}
    print(f"{name}: mean gaps to float32, of ck-moe and of stock: {gaps}")
    assert all(our_gap <= 1.5 * stock_gap for our_gap, stock_gap in gaps.values())


def test_a_dropped_clamp_is_caught_over_the_widest_floor(fleet):
    verdict = _judged(fleet, "fp8", fleet.scores("fp8-unclamped"))
    assert not any(phase.passed for phase in verdict.phases.values())
    _assert_our_kernels_ran_compiled_and_in_graphs(fleet.servers["fp8-unclamped"].log)


@pytest.mark.parametrize("format", SOURCES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(fleet, format, fault):
    phases = _judged(fleet, format, fleet.scores(format, fault)).phases
    assert not phases["decode"].passed
    # Only a decode step replays the small graphs.
    assert phases["prefill"].passed == (fault == "doubled-in-small-graphs")


@pytest.mark.parametrize(("ending", "status"), [("no verdict", 2), ("fail", 1), ("pass", 0)])
def test_the_command_judges_running_servers(fleet, ending, status):
    result = fleet.commands[ending].result()
    print(*result.stdout.split(), result.stderr)
    assert result.returncode == status
    assert ("they run the same kernels" in result.stderr) == (ending == "no verdict")
    assert ("over 2 times the noise floor" in result.stderr) == (ending == "fail")


def test_the_command_passes_on_servers_of_its_own(fleet):
    result = fleet.commands["own servers"].result()
    print(*result.stdout.split(), result.stderr)
    assert result.returncode == 0
    assert json.loads(result.stdout)["layers"] == "ck-moe runs 2 of 2 MoE layers"
    log = (fleet.folder / "command" / "plugin.log").read_text()
    _assert_our_kernels_ran_compiled_and_in_graphs(log)
    assert "reading a converted checkpoint" in log
