"""Each format from a checkpoint on disk through vLLM's loader, against the weights that its own library reads back."""

from dataclasses import replace

import pytest
from vllm.utils.math_utils import round_up

from tests.plugin.bare_layer import assert_as_promised
from tests.plugin.checkpoints import CASES, Checkpoint
from tests.plugin.loaded_model import LoadedModel, engine_config, load_model
from vllm_ck_moe.report import describe_layer

pytestmark = pytest.mark.xdist_group("checkpoints")


@pytest.mark.usefixtures("config")
@pytest.mark.parametrize("name", CASES)
def test_alone(checkpoints, name):
    checkpoint, case = checkpoints(name), CASES[name]
    model = LoadedModel.of(engine_config(checkpoint.folder, **case.options))
    assert type(model.layer.quant_method).__name__ == case.method
    assert case.summary in describe_layer(model.runner).detail
    x, logits = model.inputs()
    output, calls = model.traced(x, logits)
    assert calls == ["fused_moe"]
    assert_as_promised(output, checkpoint.expected(x, logits))

    experts = model.layer.quant_method.weights.experts()
    weights = 3 * case.experts * case.hidden * round_up(case.intermediate, 32)
    held = sum(stack.untyped_storage().nbytes() for stack in (experts.w13, experts.w2))
    assert 8 * held == weights * experts.scheme.bits


@pytest.mark.usefixtures("config")
@pytest.mark.parametrize("name", ["fp8-block", "online-fp8", "int8", "int4-zeros", "gptq", "awq", "gpt-oss"])
def test_dummy_weights_give_finite_outputs(checkpoints, name):
    model = LoadedModel.of(engine_config(checkpoints(name).folder, load_format="dummy", **CASES[name].options))
    output, calls = model.traced(*(rows[:1] for rows in model.inputs()))
    assert calls == ["fused_moe"]
    assert output.isfinite().all()


@pytest.mark.usefixtures("config")
def test_the_runners_gate_reads_hidden_states_that_are_not_yet_widened(tmp_path):
    case = replace(CASES["online-fp8-block"], hidden=192, intermediate=128)
    checkpoint = Checkpoint.write(case, tmp_path / "model")
    config = engine_config(checkpoint.folder, **case.options)
    model = LoadedModel(config, load_model(config, "require"))
    x = model.inputs()[0]
    assert model.layer.hidden_size == 256
    assert_as_promised(model(x, x), checkpoint.expected(x, model.runner.gate(x)[0]))
