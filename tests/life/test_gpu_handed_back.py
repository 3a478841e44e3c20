"""With LoRA or in batch-invariant mode the engine starts, says why it keeps its own layers, and answers as stock."""

import contextlib
import itertools
import json

import pytest
import torch
from safetensors.torch import save_file

from tests.life.models import GPU_OPTIONS, model_in, prompts_of
from tests.life.run_steps import Living, step

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("handed-back")]

HIDDEN, INTERMEDIATE, EXPERTS, RANK = 128, 128, 8, 8
# The reason, the engine's options and its environment.
SETUPS = {
    "lora": ("LoRA on the experts is not supported", {"enable_lora": True, "lora_target_modules": ["experts"]}, {}),
    "invariant": ("VLLM_BATCH_INVARIANT is set", {}, {"VLLM_BATCH_INVARIANT": "1"}),
}
PROMPTS = prompts_of(2, 55, 200)
BATCHES = {"alone": (PROMPTS[:1], 4), "among 257 tokens": (PROMPTS, 4)}


def _write_adapter(folder):
    sizes = {
        "gate_proj": (INTERMEDIATE, HIDDEN),
        "up_proj": (INTERMEDIATE, HIDDEN),
        "down_proj": (HIDDEN, INTERMEDIATE),
    }
    generator, tensors = torch.Generator().manual_seed(0), {}
    for layer, expert, (matrix, (rows, depth)) in itertools.product(range(2), range(EXPERTS), sizes.items()):
        for part, shape in (("A", (RANK, depth)), ("B", (rows, RANK))):
            name = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{matrix}.lora_{part}.weight"
            tensors[name] = torch.randn(shape, generator=generator).div(6).bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK, "target_modules": [*sizes]}))
    return folder


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """For each set-up, an engine with the plugin and one that never loads it."""
    folder = tmp_path_factory.mktemp("handed-back")
    model = model_in(folder, hidden=HIDDEN, intermediate=INTERMEDIATE, experts=EXPERTS)
    pairs = {}
    with contextlib.ExitStack() as stack:
        for name, (_, options, environment) in SETUPS.items():
            options = GPU_OPTIONS | {"enforce_eager": True, "max_num_batched_tokens": 512} | options
            steps = {"start": step("start", model=model, options=options), "plain": step("answer", batches=BATCHES)}
            if name == "lora":
                steps["adapted"] = step("answer", batches=BATCHES, adapter=_write_adapter(folder / "adapter"))
            pairs[name] = (
                stack.enter_context(Living(steps, "auto", folder / name, **environment)),
                stack.enter_context(Living(steps, "off", folder / name, **environment, VLLM_PLUGINS="")),
            )
        yield pairs


@pytest.mark.parametrize("name", SETUPS)
def test_the_engine_says_why_and_answers_as_stock(engines, name):
    ours, stock = engines[name]
    assert ours.answers("plain") == stock.answers("plain")
    assert not any(ours.result("plain")["eager"].values())
    assert "ck-moe runs 0 of 2 MoE layers" in ours.log
    assert f"left to vLLM: {SETUPS[name][0]}" in ours.log
    assert "ck-moe runs" not in stock.log


def test_an_adapter_on_the_experts_acts_as_in_stock(engines):
    ours, stock = engines["lora"]
    assert ours.answers("adapted") == stock.answers("adapted") != stock.answers("plain")


def test_a_row_alone_equals_that_row_in_a_batch(engines):
    alone, batch = engines["invariant"][0].answers("plain").values()
    assert alone[0] == batch[0]
