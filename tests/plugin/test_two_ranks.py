"""Checkpoints on two real ranks: each quantized format, converted folders and 12-bit experts."""

import pytest
import torch

from tests.plugin.bare_layer import assert_as_promised
from tests.plugin.checkpoints import CASES
from tests.plugin.folders import converted
from tests.plugin.processes import RANKS, on_two_ranks

pytestmark = pytest.mark.xdist_group("checkpoints")

LAYOUTS = {
    "tp2": ({"tensor_parallel_size": RANKS}, list(CASES)),
    "ep2": ({"tensor_parallel_size": RANKS, "enable_expert_parallel": True}, ["online-fp8", "awq", "gpt-oss"]),
    "dp2-ep": ({"data_parallel_size": RANKS, "enable_expert_parallel": True}, ["fp8-block", "int4-zeros", "gpt-oss"]),
}
QUANTIZED = [(layout, name) for layout, (_, names) in LAYOUTS.items() for name in names]
# With whether it is packed. Two ranks cut through the tiles of gpt-oss-bf16.
CONVERTED = [
    (layout, name, pack)
    for layout in ("tp2", "ep2")
    for name, pack in [("gpt-oss", False), ("gpt-oss-bf16", False), ("gpt-oss-bf16", True)]
]


@pytest.fixture(scope="module")
def ranks(sources, tmp_path_factory):
    def job(layout, name, model=None, pack=False):
        options = (CASES[name].options if name in CASES else {}) | LAYOUTS[layout][0]
        return {"model": str(model or sources(name)), "options": options, "pack": pack}

    folder = tmp_path_factory.mktemp("ranks")
    jobs = {f"{layout} {name} False": job(layout, name) for layout, name in QUANTIZED}
    for layout, name, pack in CONVERTED:
        jobs[f"{layout} {name} {pack}"] = job(layout, name, pack=pack)
        jobs[f"{layout} {name} {pack} converted"] = job(layout, name, converted(sources(name), pack))
    return on_two_ranks("tests.plugin.run_rank", jobs, folder)


@pytest.mark.parametrize(("layout", "name"), QUANTIZED)
def test_a_quantized_format(checkpoints, ranks, layout, name):
    for results in ranks:
        x, logits, output, calls = results[f"{layout} {name} False"]
        assert calls == ["fused_experts" if layout == "dp2-ep" else "fused_moe"]
        assert_as_promised(output, checkpoints(name).expected(x, logits))


@pytest.mark.parametrize(("layout", "name", "pack"), CONVERTED)
def test_a_converted_folder_computes_the_same_bits_as_its_source(ranks, layout, name, pack):
    for results in ranks:
        *_, output, calls = results[f"{layout} {name} {pack} converted"]
        assert calls == ["fused_moe"]
        assert torch.equal(output, results[f"{layout} {name} {pack}"][2])
        assert_as_promised(output, results[f"{layout} {name} False"][2].double())
