"""What the tuner proposes, and what its cost model spares it."""

import random
from dataclasses import replace

import pytest

from ck_moe import tables
from ck_moe.limits import find_fault
from ck_moe.plans import GemmPlan, GroupedPlan, OneKernelPlan
from ck_moe.rule_of_thumb import guess_plan
from tests.kernels.offline import TARGETS
from tests.kernels.quantized_layers import SCHEMES
from tests.kernels.test_compile import offline
from tests.tune.targets import target
from vllm_ck_moe.tune.candidates import challengers, change_id

PROBLEM = target().problem


@pytest.mark.parametrize("seed", range(40))
def test_any_run_of_winners_makes_a_table_that_loads(tmp_path, seed):
    draw = random.Random(seed)
    sizes = draw.choice([8, 60, 512]), draw.randint(1, 8), draw.choice([128, 2880, 7168]), draw.choice([80, 256, 7168])
    device, activation = draw.choice(list(TARGETS.values()))[1], draw.choice(["silu", "relu2_no_mul"])
    problem = target(draw.choice([None, *SCHEMES]), sizes, device, draw.choice([1, 4]), activation).problem
    tokens = 2 ** draw.randrange(14)
    best, last = guess_plan(problem, tokens), guess_plan(problem, 2**14)
    for _ in range(6):
        plans = challengers(problem, tokens, best, [guess_plan(problem, 1), last])
        assert plans
        assert len({best, *plans}) == 1 + len(plans)
        assert not any(find_fault(plan, problem) for plan in plans)
        best = draw.choice(plans)
        (tmp_path / "table").write_text(tables.format_table(rows := ((tokens, best), (2**14, last))))
        assert tables.read_table(tmp_path / "table", problem) == rows


def test_both_paths_meet_near_the_switch():
    for tokens, other in ((4, GroupedPlan), (8, OneKernelPlan)):
        best = guess_plan(PROBLEM, tokens)
        assert not isinstance(best, other)
        assert any(isinstance(plan, other) for plan in challengers(PROBLEM, tokens, best, []))


@pytest.mark.parametrize(
    ("tokens", "hopeless"),
    [
        (16384, GroupedPlan(16, GemmPlan(64, 64), GemmPlan(64, 64))),  # reads the weights for every 16 tokens
        (1, OneKernelPlan(slice=256, up_depth=32, down_rows=32, routed_tokens=1)),  # 24 blocks for 132 multiprocessors
    ],
)
def test_the_cost_model_prunes_a_hopeless_plan(tokens, hopeless):
    assert not find_fault(hopeless, PROBLEM)
    assert hopeless not in challengers(PROBLEM, tokens, guess_plan(PROBLEM, tokens), [hopeless])


def test_a_change_to_one_gemm_is_the_same_change_behind_any_other():
    first = guess_plan(PROBLEM, 4096)
    second, down = replace(first, up=replace(first.up, stages=3)), replace(first.down, stages=3)
    assert change_id(first, replace(first, down=down)) == change_id(second, replace(second, down=down))
    assert change_id(first, replace(first, down=down)) != change_id(first, second)
    assert change_id(first, replace(first, keep=not first.keep)) != change_id(first, replace(first, tile=256))


def test_the_compiler_tells_kernels_apart_as_triton_does():
    kernels, identities, pairs = offline(module="offline_identities")
    assert kernels == identities == pairs > 100
