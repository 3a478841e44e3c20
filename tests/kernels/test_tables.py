"""Tuned tables: which one applies, damaged ones, and every plan of those that ship."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ck_moe
from ck_moe import Routing, tables
from ck_moe.schedule import schedule
from tests.kernels import plans
from tests.kernels.layers import Layer
from tests.kernels.offline import TARGETS
from tests.kernels.quantized_layers import SCHEMES
from tests.kernels.shipped import SHIPPED, shipped_problem
from vllm_ck_moe.bench.target import Target
from vllm_ck_moe.tune.trials import Trials

H100, MI300 = TARGETS["sm90"][1], TARGETS["gfx942"][1]
PROBLEM = ck_moe.Problem(8, 2, 128, 128, True, torch.bfloat16, 8, H100)
SCHEDULE = ((3, plans.ONE_KERNEL), (9, plans.GROUPED), (10, plans.GROUPED_WIDE))


@pytest.fixture
def own_tables(tmp_path, monkeypatch):
    """The user's folder of tables. The library reads each table once, so its memory is cleared around the test."""

    def forget():
        schedule.cache_clear()
        ck_moe.workspace_bytes.cache_clear()

    monkeypatch.setenv("VLLM_CK_MOE_CONFIGS", str(tmp_path))
    forget()
    yield tmp_path
    forget()


def test_a_users_table_is_named_and_run(own_tables, device):
    layer = Layer.random(device)
    problem = layer.prepare().problem(2)
    path = own_tables / tables.table_name(problem)
    path.write_text(tables.format_table(SCHEDULE))
    assert ck_moe.plan_source(problem) == f"table {path}"
    for tokens, row in ((3, 0), (4, 1), (9, 1), (10, 2), (11, 2)):
        assert ck_moe.choose_plan(problem, tokens) == SCHEDULE[row][1]
        layer.check(*layer.batch(tokens))


def test_a_users_table_comes_before_a_shipped_one(own_tables, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tables, "SHIPPED", tmp_path_factory.mktemp("shipped"))
    for folder in (tables.SHIPPED, own_tables):
        (folder / tables.table_name(PROBLEM)).write_text(tables.format_table(SCHEDULE))
        assert str(folder) in ck_moe.plan_source(PROBLEM)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden": 256},
        {"top_k": 4},
        {"intermediate": 64},
        {"experts": 16, "global_experts": 16},
        {"global_experts": 16},
        {"gated": False},
        {"dtype": torch.float32},
        {"scheme": SCHEMES["fp8-block"]},
        {"device": replace(H100, processors=78)},  # an H20
        {"device": replace(MI300, processors=132)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_layer_or_gpu_does_not_get_the_table(own_tables, change):
    (own_tables / tables.table_name(PROBLEM)).write_text(tables.format_table(SCHEDULE))
    assert ck_moe.plan_source(replace(PROBLEM, **change)) == "rule of thumb"


def test_schemes_that_allow_other_plans_have_other_tables():
    schemes = {
        replace(scheme, dtype=torch.bfloat16, quantize_inputs=asked)
        for scheme in SCHEMES.values()
        for asked in (False, scheme.quantize_inputs)
    }
    problems = [replace(PROBLEM, scheme=scheme) for scheme in schemes]
    problems.append(replace(PROBLEM, scheme=SCHEMES["int8"], smoothed=True))
    assert [shipped_problem(Path(tables.table_name(problem))) for problem in problems] == problems


def table_of(*rows, version=tables.VERSION):
    return json.dumps({"version": version, "plans": [*rows, {"up_to": 99, "grouped": {}}]}).encode()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "Expecting value"),
        (table_of()[:-3], "Expecting"),
        (b"\x80\x81", "decode"),
        (b"[]", "no version"),
        (table_of(version=tables.VERSION + 1), "this release reads version"),
        (b'{"version": 1, "plans": []}', "no list of plans"),
        (b'{"version": 1, "plans": [{"up_to": 4, "one_kernel": {}}]}', "must be grouped"),
        (table_of(7), "plan 1: it must hold up_to"),
        (table_of({"up_to": 99, "grouped": {}}), "plan 2: up_to"),
        (table_of({"up_to": "4", "grouped": {}}), "up_to"),
        (table_of({"up_to": 17, "one_kernel": {"tokens": 16}}), "cannot take up to 17"),
        (table_of({"up_to": 65, "vector": {}}), "cannot take up to 65"),
        (table_of({"up_to": 1, "vector": {"up": {"warps": 16}}}), "each warp needs 128 columns"),
        (table_of({"up_to": 1, "vector": {"up": {"rows": 128, "depth": 1024}}}), "registers"),
        (table_of({"up_to": 4, "grouped": {"tiles": 16}}), "unknown setting 'tiles'"),
        (table_of({"up_to": 4, "grouped": {"tile": 16.0}}), "tile cannot be"),
        (table_of({"up_to": 4, "grouped": {"tile": 24}}), "power of two"),
        (table_of({"up_to": 4, "grouped": {"up": None}}), "expected an object"),
        (table_of({"up_to": 4, "grouped": {"up": {"stages": 0}}}), "stages"),
        (table_of({"up_to": 4, "grouped": {"up": {"pipeline": "ampere"}}}), "pipeline"),
        (table_of({"up_to": 4, "grouped": {"up": {"rows": 256, "depth": 256}}}), "shared memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_table_is_named_with_the_reason(own_tables, content, reason):
    path = own_tables / tables.table_name(PROBLEM)
    path.write_bytes(content)
    for use in (ck_moe.plan_source, lambda problem: ck_moe.choose_plan(problem, 1)):
        with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{reason}"):
            use(PROBLEM)


def test_a_row_whose_step_spans_two_scales_is_refused(own_tables):
    problem = replace(PROBLEM, hidden=256, scheme=SCHEMES["fp8-block"])
    (own_tables / tables.table_name(problem)).write_bytes(table_of({"up_to": 4, "grouped": {"up": {"depth": 256}}}))
    with pytest.raises(ValueError, match="plan 1: a step of 256 columns would span several scales"):
        ck_moe.plan_source(problem)


def test_the_users_folder_has_a_default_that_need_not_exist(own_tables, monkeypatch):
    monkeypatch.delenv("VLLM_CK_MOE_CONFIGS")
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setenv("HOME", str(own_tables))
    assert tables.find_table(PROBLEM) is None
    path = own_tables / ".config" / "ck-moe" / tables.table_name(PROBLEM)
    path.parent.mkdir(parents=True)
    path.write_text(tables.format_table(SCHEDULE))
    assert tables.find_table(PROBLEM) == path
    monkeypatch.setenv("XDG_CONFIG_HOME", str(own_tables / "elsewhere"))
    assert tables.own_folder() == own_tables / "elsewhere" / "ck-moe"


def test_a_missing_folder_is_named(own_tables):
    own_tables.rmdir()
    with pytest.raises(ValueError, match="VLLM_CK_MOE_CONFIGS"):
        ck_moe.plan_source(PROBLEM)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_each_shipped_table_is_found_and_valid(own_tables, path):
    assert ck_moe.plan_source(shipped_problem(path)) == f"table {path}"


@pytest.mark.parametrize(
    "path",
    [
        # Few at a time, since each holds a real layer on the GPU.
        pytest.param(path, id=path.stem, marks=[*plans.ON_HOPPER, pytest.mark.xdist_group(f"tables-{index % 4}")])
        for index, path in enumerate(SHIPPED)
    ],
)
def test_each_shipped_plan_matches_the_reference(path):
    """On every row of a uniform batch and of a ragged, skewed one. `hold` raises if an output is wrong."""
    problem = shipped_problem(path)
    activation = ck_moe.Activation.named("silu" if problem.gated else "silu_no_mul")
    *rows, (_, last) = tables.read_table(path, problem)
    rows = [*((min(most, 4099), plan) for most, plan in rows), (4099, last)]
    trials = Trials(Target(problem, activation, Routing(problem.top_k)), sorted(dict(rows)))
    assert all(trials.hold(tokens, plan) > 0 for tokens, plan in rows)
