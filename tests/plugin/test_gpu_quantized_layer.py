"""Each format on a GPU, through vLLM's loader: our error beside stock's, both against the dequantized weights."""

from dataclasses import replace

import pytest
import torch

from ck_moe import reference
from tests.plugin.bare_layer import as_rank, seeded
from tests.plugin.checkpoints import CASES, Checkpoint
from tests.plugin.loaded_model import LoadedModel, engine_config
from vllm_ck_moe.report import describe_layer

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("config")]

SIZES = {"hidden": 1024, "intermediate": 512, "experts": 8}
# A case of CASES, the sizes in which it differs, and its tensor-parallel ranks. Stock is slowest to compile the first.
LAYERS = {
    "gpt-oss": ("gpt-oss", {"hidden": 960, "intermediate": 480}, 1),
    **{name: (name, {}, 1) for name in ("int4", "int4-zeros", "gptq-biases", "awq", "compressed-mxfp4")},
    **{name: (name, {}, 1) for name in ("fp8-block", "fp8-tensor-static", "compressed-fp8-channel", "int8")},
    "online-fp8": ("online-fp8", {}, 1),
    "fp8-block-cut": ("fp8-block", {"intermediate": 640}, 2),
    "awq-wna16": ("awq-wna16", {"hidden": 1088}, 1),
}
# Token counts, and the calls that make each sample large enough for a ratio.
CALLS = {1: 16, 16: 2, 100: 1, 2000: 1}
ALLOWED = 1.1


def _inputs(case, rows):
    """No two logits of a row are equal, so every router picks the same experts."""
    order = seeded(1, rows, case.experts, dtype=torch.float32).argsort(dim=1)
    return seeded(2, rows, case.hidden), (order / 4).bfloat16()


def _errors(checkpoint, mode, ranks, monkeypatch):
    """The kernels that ran, and the error at each token count."""
    models = []
    for rank in range(ranks):
        if ranks > 1:
            as_rank(monkeypatch, tp_size=ranks, tp_rank=rank)
        models.append(LoadedModel.of(engine_config(checkpoint.folder, **checkpoint.case.options), mode))
    report, method = describe_layer(models[0].runner), models[0].layer.quant_method
    assert (report.fused, type(method).__name__) == (mode == "require", checkpoint.case.method)
    errors = {}
    for tokens, calls in CALLS.items():
        x, logits = _inputs(checkpoint.case, tokens * calls)
        batches = list(zip(x.split(tokens), logits.split(tokens), strict=True))
        output = sum(torch.cat([model(rows, scores.clone()).double() for rows, scores in batches]) for model in models)
        errors[tokens] = reference.relative_error(output, checkpoint.expected(x, logits))
    return report.detail if report.experts else type(method.moe_kernel.fused_experts).__name__, errors


@pytest.mark.parametrize("name", LAYERS)
def test_the_error_is_within_a_tenth_of_stocks(tmp_path, monkeypatch, name):
    base, sizes, ranks = LAYERS[name]
    case = replace(CASES[base], **SIZES | sizes)
    if hasattr(case.quantizer, "by_vllm"):
        case = replace(case, quantizer=replace(case.quantizer, by_vllm=True))
    checkpoint, measured = Checkpoint.write(case, tmp_path / "model"), []
    for mode in ("require", "off"):
        kernels, errors = _errors(checkpoint, mode, ranks, monkeypatch)
        figures = (f"{tokens}: {error.overall:.5f} / {error.worst_row:.5f}" for tokens, error in errors.items())
        print(f"{name} error (tokens: overall / worst row)", *figures, kernels, sep="   ")
        measured.append((kernels, errors))
    (our_kernels, ours), (_, stock) = measured
    bounds = {tokens: reference.RelativeError(*(ALLOWED * part for part in error)) for tokens, error in stock.items()}
    assert [tokens for tokens in CALLS if not ours[tokens].within(bounds[tokens])] == []
    # A checkpoint that stock misreads would pass the comparison. Rounding activations to 8 bits costs up to 0.05.
    assert ours[1].within(reference.PROMISED_ERROR)
    quantizes = "or fp8 activations" in our_kernels or "or int8 activations" in our_kernels
    assert all(error.overall < 0.08 if quantizes else error.within(reference.PROMISED_ERROR) for error in ours.values())
