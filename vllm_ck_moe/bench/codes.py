"""Random quantized weights. Imports no vLLM."""

import dataclasses

import torch

import ck_moe
from ck_moe_weights import Quantization
from vllm_ck_moe.bench.shapes import Job

WEIGHT_SPREAD = 0.02

# The root mean square of the values that are drawn.
_CODE_SPREAD = {"fp8": 64.0, "int8": 74.0, "int4": 4.6}
_MXFP4_EXPONENTS = (119, 122)  # scales of 2^-8 to 2^-6


def scheme_of(quantization: Quantization, dtype: torch.dtype) -> ck_moe.Scheme:
    block = quantization.block
    return ck_moe.Scheme(
        quantization.format, block, block, dtype, quantization.zero_points, quantization.quantize_inputs
    )


def our_scheme(job: Job) -> ck_moe.Scheme | None:
    """Raises ValueError if the job's dtype does not suit its format."""
    dtype = getattr(torch, job.dtype)
    if job.packed:
        return dataclasses.replace(ck_moe.TWELVE_BIT, dtype=dtype)
    return scheme_of(job.quantization, dtype) if job.quantization else None


def random_stack(
    quantization: Quantization, sizes: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device | str
) -> ck_moe.Quantized:
    """`sizes` are experts, halves, the rows of a half, and depth. Scales vary, so that a misplaced one shows."""
    experts, halves, rows, depth = sizes
    format, (block_rows, block_depth) = quantization.format, quantization.block

    def integers(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, device=device)

    values = integers(0, 256, experts, halves * rows, depth * quantization.bits // 8)
    if format == "int8":
        values = values.view(torch.int8)
    elif format == "fp8":
        values = values.view(torch.float8_e4m3fn)
        for expert in values:
            expert.copy_(torch.empty(expert.shape, device=device).normal_(std=_CODE_SPREAD[format]).clamp_(-448, 448))

    blocks = experts, halves * -(-rows // (block_rows or rows)), -(-depth // (block_depth or depth))
    if format == "mxfp4":
        return ck_moe.Quantized(values, integers(*_MXFP4_EXPONENTS, *blocks))
    scales = (0.5 + torch.rand(blocks, dtype=torch.float32, device=device)) * WEIGHT_SPREAD / _CODE_SPREAD[format]
    if block_rows is None:  # Or stock would round the weights again, to bring gate and up to one scale.
        scales = scales[:, :1].expand(blocks)
    zeros = integers(6, 11, *blocks) if quantization.zero_points else None
    return ck_moe.Quantized(values, scales.to(dtype) if format == "int4" else scales, zeros)
