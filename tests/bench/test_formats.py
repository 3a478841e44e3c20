"""Benchmarking quantized layers: finding the format, its floor and bounds, and loading it into vLLM's layer."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ck_moe import reference
from ck_moe.reference import RelativeError
from ck_moe_weights import QUANTIZATIONS, MoEShape, quantization_name
from tests.bench.on_cpu import JOBS
from tests.kernels.offline import H100
from vllm_ck_moe.bench import checkpoint, command
from vllm_ck_moe.bench.results import Cell
from vllm_ck_moe.bench.shapes import NAMED_SHAPES, PACKED, QUANTIZED_GRID, Job
from vllm_ck_moe.bench.target import Target
from vllm_ck_moe.bench.workers import waves
from vllm_ck_moe.bench.workload import QuantizedLayer, Workload, activation_of, cold_copies, random_layer

SHAPE = MoEShape(8, 2, 256, 128)
GRID = [
    Job(f"{name}:{format}", NAMED_SHAPES[name], routings=("uniform", "skewed"), format=format)
    for name, formats in QUANTIZED_GRID.items()
    for format in formats
]
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}


def preset(*names, **weights):
    """A quantization_config as the compressed-tensors library writes it."""
    library = pytest.importorskip("compressed_tensors.quantization")
    groups = {name: library.preset_name_to_scheme(name, ["Linear"]).model_dump(mode="json") for name in names}
    for group in groups.values():
        group["weights"].update(weights)
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, None),
        ({"quantization_config": None}, None),
        ({"quantization_config": FP8}, "fp8-block"),
        ({"text_config": {"quantization_config": FP8}}, "fp8-block"),
        ({"quantization_config": FP8, "expert_dtype": "fp4"}, "mxfp4"),
        ({"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}, "fp8-tensor"),
        ({"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}, "mxfp4"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}}, "int4"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 64}}, "int4-g64-zp"),
    ],
)
def test_a_models_own_format(config, expected):
    assert quantization_name(config) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "FP8": "fp8-tensor",
        "FP8_DYNAMIC": "fp8-channel",
        "FP8_BLOCK": "fp8-block",
        "W8A8": "int8",
        "W4A16": "int4",
        "W4A16_ASYM": "int4-zp",
        "MXFP4A16": "mxfp4",
    }.items(),
)
def test_the_presets_of_compressed_tensors(name, expected):
    assert quantization_name(preset(name)) == expected


@pytest.mark.parametrize(
    ("names", "weights"),
    [(["NVFP4"], {}), (["W8A16"], {}), (["W4A16", "FP8"], {}), (["W4A16"], {"actorder": "group"})],
    ids=str,
)
def test_other_presets_are_not_taken_for_known_ones(names, weights):
    with pytest.raises(ValueError, match="no known format"):
        quantization_name(preset(*names, **weights))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (FP8 | {"weight_block_size": [1, 32]}, "no known format"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}, "no known format"),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, "no known format"),
        ({"quant_method": "awq"}, "malformed.*bits"),
        ("fp8", "malformed"),
    ],
)
def test_other_schemes_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        quantization_name({"quantization_config": settings})


@pytest.mark.parametrize("format", QUANTIZATIONS)
def test_the_config_that_vllm_gets_describes_the_format(format):
    assert quantization_name(checkpoint.model_config(Job("shape", SHAPE, format=format))) == format


@pytest.mark.parametrize(
    ("name", "format", "one_token", "many_tokens"),
    [
        ("qwen3-30b", "fp8-block", 12.2, 824.6),
        ("qwen3-30b", "int4", 6.3, 1565.8),
        ("gpt-oss-20b", "mxfp4", 17.1, 4128.5),
    ],
)
def test_the_floor_follows_the_format(name, format, one_token, many_tokens):
    shape = NAMED_SHAPES[name]
    layer = QuantizedLayer.random(shape, QUANTIZATIONS[format], torch.bfloat16, "meta")
    assert layer.floor_us(1, shape.top_k) == pytest.approx(one_token, abs=0.05)
    assert layer.floor_us(16384, shape.experts) == pytest.approx(many_tokens, abs=0.05)


def test_12_bits_lower_the_floor_and_not_the_bound():
    layer = random_layer(Job("shape", NAMED_SHAPES["qwen3-30b"], format=PACKED), "meta")
    assert layer.floor_us(1, 8) == pytest.approx(18.3, abs=0.05)
    cell = Cell("shape", "uniform", 64, PACKED)
    cell.judge(ours=RelativeError(0.006, 0.007), stock=RelativeError(0.004, 0.005))
    assert "ours has relative error" in cell.failure


def test_12_bits_need_bf16():
    with pytest.raises(ValueError, match=r"shape: .*needs dtype torch\.bfloat16"):
        command.check([Job("shape", SHAPE, "float16", format=PACKED)])


def test_the_grid_is_one_wave_on_an_h100_and_far_exceeds_l2():
    assert waves(GRID, 78 * 2**30, most=16) == [GRID]
    for job in GRID:
        layer_bytes = job.shape.experts * job.shape.weights_per_expert * job.bytes_per_weight
        assert cold_copies(job.shape, job.bytes_per_weight) * layer_bytes > 10 * 50e6


@pytest.mark.parametrize("job", GRID, ids=lambda job: job.name)
def test_every_layer_of_the_grid_can_be_compiled_ahead(job):
    assert all(Target.of_job(job, H100).launches(tokens) for tokens in job.tokens)


@pytest.mark.parametrize("format", ["fp8-block", "fp8-channel", "int8"])
def test_the_bound_admits_quantized_activations_but_not_misplaced_scales(format):
    torch.manual_seed(0)
    layer = random_layer(Job("shape", SHAPE, format=format), "cpu")
    workload = Workload.random(layer, 64)
    rest = layer.scheme, activation_of(SHAPE), *reference.route(workload.logits[-1], layer.routing)

    def failure(w13):
        error = workload.error(reference.quantized_experts(workload.x, w13, layer.w2, *rest, input_groups=(None, None)))
        cell = Cell("shape", "uniform", 64, format)
        cell.judge(ours=error, stock=error)
        return cell.failure

    assert failure(layer.w13) is None
    assert "wrong result" in failure(layer.w13._replace(scales=layer.w13.scales.flip(1, 2)))


def test_weight_only_formats_get_no_room_for_quantized_activations():
    cell = Cell("shape", "uniform", 64, "int4")
    cell.judge(ours=RelativeError(0.04, 0.05), stock=RelativeError(0.004, 0.005))
    assert "ours has relative error" in cell.failure
    assert cell.error_ratio == pytest.approx(10)


def test_each_format_loads_into_vllms_layer(tmp_path):
    pytest.importorskip("vllm")
    arguments = [sys.executable, "-m", "tests.bench.on_cpu", tmp_path]
    result = subprocess.run(arguments, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    errors = json.loads(result.stdout.splitlines()[-1])
    assert list(errors) == [job.name for job in JOBS]
    assert all(error < reference.PROMISED_ERROR.worst_row for error in errors.values()), errors
