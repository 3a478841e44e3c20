"""The steps that need no GPU, through vLLM's real engine."""

import pytest

from no_gpu import ENGINE_OPTIONS
from tests.life.models import model_in, prompts_of
from tests.life.run_steps import Living, step

pytestmark = pytest.mark.xdist_group("life")

SIZES = {"hidden": 128, "intermediate": 128, "experts": 4}
BATCHES = {"batches": {"two prompts": (prompts_of(5, 2), 1)}}
# The engine's options and its environment.
REFUSED = {
    "LoRA on the experts is not supported": ({"enable_lora": True}, {}),
    "VLLM_BATCH_INVARIANT is set": ({}, {"VLLM_BATCH_INVARIANT": "1"}),
}
ATTENTION_LORA = {"enable_lora": True, "lora_target_modules": ["qkv_proj", "o_proj"]}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("life")
    first, second = (model_in(folder, seed=seed, **SIZES) for seed in (0, 1))
    steps = {
        "start on B": step("start", model=second, options=ENGINE_OPTIONS),
        "fresh B": step("answer", **BATCHES),
        "stop B": step("stop"),
        "start on A": step("start", model=first, options=ENGINE_OPTIONS),
        "A": step("answer", **BATCHES),
        "B": step("reload", model=second, **BATCHES),
        "A again": step("reload", model=first, **BATCHES),
        "stop A": step("stop"),
        "start with LoRA": step("start", model=first, options=ENGINE_OPTIONS | ATTENTION_LORA),
        "with LoRA": step("answer", **BATCHES),
        "stop LoRA": step("stop"),
    }
    for reason, (options, environment) in REFUSED.items():
        steps[reason] = step("refuse_to_start", model=first, options=ENGINE_OPTIONS | options, environment=environment)
    with Living(steps, "require", folder, on_gpu=False) as living:
        yield living


def test_each_reload_equals_a_fresh_load_at_the_same_addresses(engine):
    assert engine.answers("B") == engine.answers("fresh B") != engine.answers("A")
    assert engine.result("B")["addresses"] == engine.result("A")["addresses"]
    assert engine.result("A again") == engine.result("A")
    assert engine.result("A")["eager"] == {"two prompts": [7]}


def test_lora_on_attention_alone_leaves_the_experts_to_us(engine):
    engine.result("start with LoRA")
    assert engine.result("with LoRA")["eager"] == engine.result("A")["eager"]
    assert engine.answers("with LoRA") == engine.answers("A")


@pytest.mark.parametrize("reason", REFUSED)
def test_require_stops_the_engine_with_the_reason(engine, reason):
    start = "VLLM_CK_MOE=require, but model.layers.0.mlp.experts cannot run on ck-moe's kernels: "
    assert engine.result(reason)["message"].startswith(start + reason)
