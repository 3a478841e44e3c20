"""Tiny quantized checkpoints, each beside the weights that it stands for."""

import json
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ck_moe import Activation, Routing, reference
from tests.plugin.quantizers import Awq, ExactInFp8, Fp8, Gptq, Mxfp4, compressed_int, compressed_mxfp4, compressed_w8a8
from tiny_model import make_tiny_model

TOP_K = 2
_MATRIX = re.compile(r"\.experts\.(\d+\.\w+_proj\.weight|gate_up_proj|down_proj)$")
_FIRST_LAYER = "model.layers.0.mlp.experts"


@dataclass(frozen=True)
class Case:
    """`method` is the class that vLLM picks, and `summary` what the start-up summary says of the weights."""

    quantizer: object
    method: str
    summary: str
    hidden: int = 128
    intermediate: int = 256
    experts: int = 4
    family: str = "qwen3_moe"
    biases: bool = False  # where the architecture has none
    options: dict = field(default_factory=dict)  # for the engine


def _online(name, method, summary, **sizes):
    options = {"quantization": name, "quantization_config": {"ignore": ["re:.*attn.*", "re:.*mlp.gate$"]}}
    return Case(ExactInFp8(), method, summary, options=options, **sizes)


_CT_FP8, _CT_INT4 = "CompressedTensorsW8A8Fp8MoEMethod", "CompressedTensorsWNA16MoEMethod"
_BLOCKS, _MXFP4 = "fp8 weights in 128 x 128 blocks", "mxfp4 weights in groups of 32"
_TENSOR, _CHANNEL = "fp8 weights per tensor", "fp8 weights per channel"
_ZEROS = "with zero points"
CASES = {
    # Two ranks cut through the middle block of three.
    "fp8-block": Case(Fp8(), "Fp8MoEMethod", _BLOCKS, hidden=256, intermediate=384),
    "fp8-partial-blocks": Case(Fp8(), "Fp8MoEMethod", "in 64 x 128 blocks and in 128 x 64 blocks", 160, 192),
    "fp8-tensor": Case(Fp8(None), "Fp8MoEMethod", _TENSOR),
    "fp8-tensor-static": Case(Fp8(None, "static"), "Fp8MoEMethod", _TENSOR),
    "compressed-fp8-block": Case(compressed_w8a8("float", "block"), _CT_FP8, _BLOCKS, hidden=256, intermediate=384),
    "compressed-fp8-channel": Case(compressed_w8a8("float", "channel"), _CT_FP8, _CHANNEL, intermediate=176),
    "compressed-fp8-static": Case(compressed_w8a8("float", "tensor", dynamic=False), _CT_FP8, _TENSOR),
    "online-fp8": _online("fp8", "Fp8PerTensorOnlineMoEMethod", _TENSOR),
    "online-fp8-channel": _online("fp8_per_channel", "Fp8PtpcOnlineMoEMethod", _CHANNEL),
    "online-fp8-block": _online("fp8_per_block", "Fp8PerBlockOnlineMoEMethod", _BLOCKS, intermediate=384),
    "int8": Case(compressed_w8a8("int", "channel"), "CompressedTensorsW8A8Int8MoEMethod", "int8 weights per channel"),
    "int4": Case(compressed_int(128), _CT_INT4, "int4 weights in groups of 128, bfloat16"),
    "int4-zeros": Case(compressed_int(32, symmetric=False), _CT_INT4, f"groups of 32 {_ZEROS}"),
    "gptq": Case(Gptq(128, symmetric=True), "AutoGPTQMoEMethod", "int4 weights in groups of 128, bfloat16"),
    "gptq-biases": Case(Gptq(32, symmetric=True), "AutoGPTQMoEMethod", "groups of 32, bfloat16", biases=True),
    "gptq-fp16": Case(Gptq(64, True), "AutoGPTQMoEMethod", "groups of 64, float16", options={"dtype": "float16"}),
    "awq": Case(Awq(64, symmetric=False), "AutoAWQMoEMethod", f"groups of 64 {_ZEROS}"),
    "awq-symmetric": Case(Awq(128, symmetric=True), "AutoAWQMoEMethod", "groups of 128, bfloat16"),
    # Sizes that Marlin refuses, and groups that two ranks cut through.
    "gptq-wna16": Case(Gptq(64, symmetric=True), "MoeWNA16Method", "groups of 64, bfloat16", 192, 192),
    "awq-wna16": Case(Awq(64, symmetric=False), "MoeWNA16Method", f"groups of 64 {_ZEROS}", 192, 192),
    # Of five groups, one rank gets three.
    "gpt-oss": Case(Mxfp4(blocks=True), "GptOssMxfp4MoEMethod", _MXFP4, 96, 160, family="gpt_oss"),
    "mxfp4": Case(Mxfp4(), "Mxfp4MoEMethod", _MXFP4),
    "compressed-mxfp4": Case(compressed_mxfp4(), "PackedMxfp4MoEMethod", _MXFP4),
    "compressed-mxfp4-w4a4": Case(compressed_mxfp4(4), "CompressedTensorsW4A4Mxfp4MoEMethod", _MXFP4),
    "compressed-mxfp4-w4a8": Case(compressed_mxfp4(8), "CompressedTensorsW4A8Mxfp4MoEMethod", _MXFP4),
}


def _uneven_matrix(rows, depth):
    """Magnitudes differ by block, by group and by row, so that a scale from the wrong place shows."""
    matrix = torch.randn(rows, depth) * depth**-0.5
    for block_rows, block_depth in ((rows, depth), (128, 128), (1, 32), (1, depth)):
        levels = torch.rand(-(-rows // block_rows), -(-depth // block_depth)).sub(0.5).exp2()
        matrix *= levels.repeat_interleave(block_rows, 0).repeat_interleave(block_depth, 1)[:rows, :depth]
    return matrix


def _quantize_stack(quantizer, name, shape):
    """gpt-oss keeps [experts, depth, rows] in 16 bits, and [experts, rows, ...] quantized."""
    parts, exact = zip(*(quantizer(_uneven_matrix(*shape[:0:-1])) for _ in range(shape[0])), strict=True)
    stacks = {f"{name}_{suffix}": torch.stack([part[suffix] for part in parts]) for suffix in parts[0]}
    return stacks, torch.stack(exact).mT


@dataclass(frozen=True)
class Checkpoint:
    case: Case
    folder: Path

    @property
    def dequantized(self):
        """The folder of the same model in float32."""
        return self.folder.with_name(f"{self.folder.name}-dequantized")

    @classmethod
    def write(cls, case, folder, seed=0, layers=1, **overrides):
        checkpoint, gpt_oss = cls(case, folder), case.family == "gpt_oss"
        names = ("num_local_experts", "intermediate_size") if gpt_oss else ("num_experts", "moe_intermediate_size")
        sizes = dict(zip(names, (case.experts, case.intermediate), strict=True), hidden_size=case.hidden)
        make_tiny_model(checkpoint.dequantized, case.family, seed, num_hidden_layers=layers, **sizes | overrides)
        shutil.copytree(checkpoint.dequantized, folder)
        exact, stored = load_file(folder / "model.safetensors"), {}
        for name, tensor in list(exact.items()):
            if not _MATRIX.search(name):
                stored[name] = tensor
            elif gpt_oss:
                stacks, exact[name] = _quantize_stack(case.quantizer, name, tensor.shape)
                stored |= stacks
            else:
                module = name.removesuffix(".weight")
                parts, exact[name] = case.quantizer(_uneven_matrix(*tensor.shape))
                stored |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
                if case.biases:
                    stored[f"{module}.bias"] = exact[f"{module}.bias"] = torch.randn(len(tensor)).bfloat16() / 4
        for target, tensors in ((folder, stored), (checkpoint.dequantized, {n: t.float() for n, t in exact.items()})):
            tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
            save_file(tensors, target / "model.safetensors", {"format": "pt"})
        if case.quantizer.config:
            config = json.loads((folder / "config.json").read_text())
            (folder / "config.json").write_text(json.dumps(config | {"quantization_config": case.quantizer.config}))
        return checkpoint

    def tensors(self):
        return load_file(self.folder / "model.safetensors")

    def expected(self, x, logits):
        """The first layer's experts in float64."""
        exact = load_file(self.dequantized / "model.safetensors", device=str(x.device))
        if self.case.family == "gpt_oss":
            activation = Activation("silu", limit=7.0, alpha=1.702, beta=1.0)
            w13, w13_bias = (exact[f"{_FIRST_LAYER}.gate_up_proj{suffix}"] for suffix in ("", "_bias"))
            w13, w13_bias = (torch.cat([rows[..., 0::2], rows[..., 1::2]], -1) for rows in (w13, w13_bias))
            w13, w2 = w13.mT, exact[f"{_FIRST_LAYER}.down_proj"].mT
            w2_bias = exact[f"{_FIRST_LAYER}.down_proj_bias"]
        else:
            activation = Activation()
            w13, w2 = self._stacks(exact, "weight")
            w13_bias, w2_bias = self._stacks(exact, "bias") if self.case.biases else (None, None)
        routes = reference.route(logits, Routing(TOP_K))
        return reference.fused_experts(x, w13, w2, activation, *routes, w13_bias=w13_bias, w2_bias=w2_bias)

    def _stacks(self, exact, suffix):
        gate, up, down = (
            torch.stack([exact[f"{_FIRST_LAYER}.{expert}.{part}_proj.{suffix}"] for expert in range(self.case.experts)])
            for part in ("gate", "up", "down")
        )
        return torch.cat([gate, up], dim=1).double(), down.double()
