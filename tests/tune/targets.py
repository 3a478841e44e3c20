"""Layers to tune, as they are served and as small as the interpreter needs."""

import torch

import ck_moe
from tests.kernels.offline import H100
from tests.kernels.quantized_layers import SCHEMES
from vllm_ck_moe.bench.target import Target


def target(scheme=None, sizes=(128, 8, 2048, 768), device=H100, ranks=1, activation="silu", **options):
    scheme, activation = SCHEMES.get(scheme), ck_moe.Activation.named(activation)
    dtype = scheme.dtype if scheme else torch.bfloat16
    problem = ck_moe.Problem(*sizes, activation.gated, dtype, ranks * sizes[0], device, scheme)
    return Target(problem, activation, options.pop("routing", ck_moe.Routing(sizes[1])), **options)
