"""A random layer as vLLM would find it in a checkpoint: the model's config, and the layer's parameters."""

from typing import Any

import torch

import ck_moe
from ck_moe_weights import MoEShape, Quantization
from vllm_ck_moe.bench.shapes import Job
from vllm_ck_moe.bench.workload import Layer

_FP8_BLOCK = 128


def model_config(job: Job) -> dict[str, Any]:
    """The contents of config.json. vLLM picks gpt-oss's own mxfp4 method by the model's type."""
    gpt_oss = job.format == "mxfp4" and _interleaved(job.shape)
    config = {
        "architectures": ["GptOssForCausalLM" if gpt_oss else "Qwen3MoeForCausalLM"],
        "model_type": "gpt_oss" if gpt_oss else "qwen3_moe",
        "dtype": job.dtype,
        "hidden_size": job.shape.hidden,
        "num_hidden_layers": 2,
        "max_position_embeddings": 4096,
    }
    return config | ({"quantization_config": _quantization_config(job.quantization)} if job.quantization else {})


def _quantization_config(quantization: Quantization) -> dict[str, Any]:
    format, (rows, depth) = quantization.format, quantization.block
    if format == "mxfp4":
        return {"quant_method": "mxfp4"}
    if format == "fp8" and rows != 1:
        return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": rows and [rows, depth]}
    kind = "float" if format == "fp8" else "int"
    numbers = {"num_bits": quantization.bits, "type": kind, "symmetric": not quantization.zero_points}
    if format == "int4":
        packing, weights, inputs = "pack", numbers | {"strategy": "group", "group_size": depth}, None
    else:
        packing, weights = kind, numbers | {"strategy": "channel"}
        inputs = numbers | {"strategy": "token", "dynamic": True}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{packing}-quantized",
        "config_groups": {"experts": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
        "ignore": [],
    }


def load(experts: torch.nn.Module, layer: Layer, packed: bool = False) -> None:
    """Fill vLLM's `RoutedExperts` as its loaders do."""
    shape = layer.shape
    for prefix, stack, bias, halves in (
        ("w13", layer.w13, layer.w13_bias, 2 if shape.gated else 1),
        ("w2", layer.w2, layer.w2_bias, 1),
    ):
        matrix = _Matrix(experts, prefix, halves, _interleaved(shape))
        if bias is not None:
            matrix.place(matrix.parameter("bias")[..., None], bias[..., None])
        if isinstance(stack, ck_moe.Quantized):
            matrix.load_quantized(stack)
        elif packed:
            matrix.load_quantized(ck_moe.pack_weights(stack))
        else:
            matrix.place(matrix.parameter("weight"), stack)


def _interleaved(shape: MoEShape) -> bool:
    return shape.activation == "swigluoai"


class _Matrix:
    """The parameters of w13, or those of w2."""

    def __init__(self, experts: Any, prefix: str, halves: int, interleaved: bool) -> None:
        self._experts, self._prefix, self._halves, self._interleaved = experts, prefix, halves, interleaved

    def parameter(self, *suffixes: str) -> torch.Tensor:
        """Each quantization method has names of its own."""
        names = [f"{self._prefix}_{suffix}" for suffix in suffixes]
        for name in names:
            if (found := getattr(self._experts, name, None)) is not None:
                return found.data
        raise ValueError(f"vLLM's layer has no {' or '.join(names)} in this format")

    def place(self, target: torch.Tensor, source: torch.Tensor, by_row: bool = True) -> None:
        """Both are [E, rows, columns]. Some back ends pad the sizes, with zeros."""
        source = source.unflatten(1, (self._halves, -1))
        if self._interleaved and by_row:
            by_half = target.zero_().unflatten(1, (-1, self._halves)).transpose(1, 2)
        else:
            by_half = target.zero_().unflatten(1, (self._halves, -1))
        rows, columns = map(min, by_half.shape[2:], source.shape[2:])
        by_half[:, :, :rows, :columns] = source[:, :, :rows, :columns]

    def load_quantized(self, stack: ck_moe.Quantized) -> None:
        # An int32 of packed codes starts with its lowest nibble, so its bytes are ours.
        self.place(self.parameter("weight_packed", "weight").view(torch.uint8), stack.values.view(torch.uint8))

        target, scales = self.parameter("weight_scale_inv", "weight_scale", "weight_shift"), stack.scales
        # vLLM takes finer blocks when the intermediate size ends inside one.
        for axis, size in enumerate(getattr(self._experts.quant_method, "scale_block_size", None) or (), start=1):
            scales = scales.repeat_interleave(_FP8_BLOCK // size, dim=axis)
        by_row = stack.scales.shape[1] == stack.values.shape[1]
        self.place(target if target.ndim == 3 else target.view(len(target), -1, 1), scales, by_row)

        if stack.zeros is not None:  # These are packed along the rows.
            target = self.parameter("weight_zero_point")
            zeros = stack.zeros.new_empty(len(target), 8 * target.shape[1], target.shape[2])
            self.place(zeros, stack.zeros)
            pairs = zeros[:, 0::2] | zeros[:, 1::2] << 4
            target.mT.copy_(pairs.mT.flatten().view(torch.int32).view(target.mT.shape))
