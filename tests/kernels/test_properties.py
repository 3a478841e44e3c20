"""Seeded batches through the whole layer, on the plans that the library picks, in each format and routing.

Sizes and rules are compiled into the kernels, so they are few and fixed. What is drawn is all that is not.
"""

import math
import random

import pytest
import torch

import ck_moe
from ck_moe import Routing, reference
from tests.kernels import plans
from tests.kernels.layers import Layer, assert_accurate, assert_same_bits, normal
from tests.kernels.quantized_layers import QuantizedLayer

# A format or a dtype; this rank's experts, hidden and intermediate size; all experts; the routing; other options.
CASES = {
    "bf16": (torch.bfloat16, (7, 96, 88), 7, Routing(3), {"activation": "swigluoai", "bias": True}),
    "fp16": (torch.float16, (5, 128, 40), 12, Routing(4, "sigmoid", True, None, 4, 2, 2.5), {"activation": "gelu"}),
    "bf12": ("bf12", (6, 160, 80), 6, Routing(1, "sigmoid", False), {"activation": "relu2_no_mul"}),
    "fp8": ("fp8-block", (4, 256, 160), 9, Routing(3, "sqrtsoftplus", scale=1.5), {}),
    "int8": ("int8", (6, 128, 96), 6, Routing(2, renormalize=False), {"bias": True}),
    "int4": ("int4-32-zeros", (3, 96, 160), 10, Routing(5, "sigmoid", num_groups=5, top_groups=3), {}),
    "mxfp4": ("mxfp4", (8, 96, 64), 8, Routing(4), {"activation": "swigluoai", "bias": True}),
}
# The interpreter is slow, and a GPU compiles anew for each plan.
DRAWS, TOKENS = {"cpu": 2, "cuda": 30}, {"cpu": (1, 3, 16, 17, 29), "cuda": (9, 16, 3000, 4096)}


def draw_logits(draws, tokens, experts, device):
    """Even, skewed, the same for every token, or full of ties."""
    logits = normal(tokens, experts, device=device, dtype=torch.float32)
    popularity = 3 * normal(experts, device=device, dtype=torch.float32)
    drawn = draws.choice([logits, logits + popularity, logits[:1].repeat(tokens, 1), logits.round()])
    return (64 * drawn.clamp(-6, 6)).round() / 64  # Scores that differ at all then differ in float32.


def draw_expert_map(local, experts, device):
    return None if local == experts else (torch.randperm(experts) + local - experts).clamp(min=-1).int().to(device)


@pytest.mark.parametrize("name", CASES)
def test_rows_are_right_and_depend_on_neither_their_order_nor_their_neighbours(device, name):
    weights, (local, hidden, intermediate), experts, routing, options = CASES[name]
    options = options | {"experts": local, "hidden": hidden, "intermediate": intermediate}
    quantized, draws = isinstance(weights, str), random.Random(name)
    layer = (
        QuantizedLayer.random(device, weights, **options)
        if quantized
        else Layer.random(device, dtype=weights, **options)
    )
    problem = layer.prepare().problem(routing.top_k, experts)
    for _ in range(DRAWS[device.type]):
        tokens = draws.choice(TOKENS[device.type])
        x, logits = layer.input(tokens), draw_logits(draws, tokens, experts, device)
        expert_map = draw_expert_map(local, experts, device)
        padding = (torch.rand(tokens) < draws.choice([0, 0.3])).to(device)

        out = layer.run_routed(x, logits, routing, expert_map, padding=padding)
        batch = x, *reference.route(logits, routing, padding), expert_map
        if quantized:
            layer.assert_right(out, batch, plans.quantizes(ck_moe.choose_plan(problem, tokens)))
        else:
            assert_accurate(out, layer.expected(*batch))
        assert (out[padding] == 0).all()

        order, spoilt = torch.randperm(tokens).to(device), (torch.rand(tokens) < 0.25).to(device)
        x[spoilt] = logits[spoilt] = draws.choice([math.nan, math.inf, -math.inf])
        moved = layer.run_routed(x[order], logits[order], routing, expert_map, padding=padding[order])
        assert_same_bits(moved[~spoilt[order]], out[order][~spoilt[order]])
