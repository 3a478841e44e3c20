"""The problems and plans of the shipped tables, read back from their file names."""

import re
from dataclasses import replace

import torch

import ck_moe
from ck_moe import tables
from ck_moe_weights import QUANTIZATIONS
from tests.kernels.offline import H100, TARGETS
from vllm_ck_moe.bench.codes import scheme_of
from vllm_ck_moe.bench.shapes import GRID_SHAPES, NAMED_SHAPES, QUANTIZED_GRID

SHIPPED = sorted(tables.SHIPPED.glob("*.json"))


def _scheme(weights):
    format, *words = weights.split("_")
    if format == "16bit":
        return None
    blocks = [tuple(None if n == "all" else int(n) for n in word.split("x")) for word in words if "x" in word]
    return ck_moe.Scheme(format, blocks[0], blocks[-1], zero_points="zeros" in words, quantize_inputs="a8" in words)


def shipped_problem(path):
    gpu, processors, weights, experts, spread, top_k, hidden, intermediate, no_gate = re.fullmatch(
        r"(\w+)x(\d+)-(\w+)-e(\d+)(?:of(\d+))?-k(\d+)-h(\d+)-i(\d+)(-nogate)?\.json", path.name
    ).groups()
    device, sizes = replace(TARGETS[gpu][1], processors=int(processors)), (experts, top_k, hidden, intermediate)
    rest = int(spread or experts), device, _scheme(weights), weights.endswith("_smooth")
    return ck_moe.Problem(*map(int, sizes), not no_gate, torch.bfloat16, *rest)


def shipped_plans():
    """A name, the problem, the most tokens and the plan of each row."""
    for path in SHIPPED:
        problem = shipped_problem(path)
        for row, (most, plan) in enumerate(tables.read_table(path, problem)):
            yield f"{path.stem}-{row}", problem, most, plan


def _grid_problem(shape, scheme):
    sizes = shape.experts, shape.top_k, shape.hidden, shape.intermediate, shape.gated
    return ck_moe.Problem(*sizes, torch.bfloat16, shape.experts, H100, scheme)


GRID_PROBLEMS = [
    *(
        _grid_problem(NAMED_SHAPES[name], scheme_of(QUANTIZATIONS[format], torch.bfloat16))
        for name, formats in QUANTIZED_GRID.items()
        for format in formats
    ),
    *(_grid_problem(NAMED_SHAPES[name], ck_moe.TWELVE_BIT) for name in GRID_SHAPES),
]
