"""Each checkpoint format, written and read back by its own library, so that no misreading of ours cancels out.

A quantizer has the checkpoint's `config`, and turns one matrix into its tensors and the weights that they stand for.
Only the experts are quantized: vLLM's quantized linear layers do not run without a GPU.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

_ATTENTION = [f"model.layers.{layer}.self_attn.{part}_proj" for layer in range(2) for part in "qkvo"]
_ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]
_INPUT_SCALE = 0.1  # leaves room for the activations of every test


def _tiles(matrix, rows, depth):
    """[row blocks, depth blocks, weights of a block], padded with zeros."""
    padded = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % depth, 0, -len(matrix) % rows))
    return padded.unflatten(1, (-1, depth)).unflatten(0, (-1, rows)).transpose(1, 2).flatten(2)


@dataclass(frozen=True)
class Fp8:
    """By transformers."""

    block: tuple[int, int] | None = (128, 128)
    activations: str = "dynamic"

    @property
    def config(self):
        settings = {"activation_scheme": self.activations, "weight_block_size": self.block and list(self.block)}
        return {"quant_method": "fp8", "ignored_layers": _ATTENTION + _ROUTERS, **settings}

    def __call__(self, matrix):
        owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=self.block))
        rows, depth = matrix.shape
        if self.block:  # transformers takes whole blocks only
            matrix = torch.nn.functional.pad(matrix, (0, -depth % self.block[1], 0, -rows % self.block[0]))
        values, scales = Fp8Quantize(owner).convert({"m.weight": matrix}).values()
        exact = Fp8Dequantize(owner)._dequantize_one(values, scales, torch.float32)[:rows, :depth]
        tensors = {"weight": values[:rows, :depth]}
        tensors |= {"weight_scale_inv": scales} if self.block else {"weight_scale": scales.reshape(())}
        return tensors | ({"input_scale": torch.tensor(_INPUT_SCALE)} if self.activations == "static" else {}), exact


class Compressed:
    """By compressed-tensors."""

    def __init__(self, format, weights, inputs=None):
        self._format, self._group = format, {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        self._scheme = QuantizationScheme(**self._group)

    @property
    def config(self):
        groups, ignore = {"experts": self._group}, ["lm_head", "re:.*attn.*", "re:.*mlp.gate$"]
        return {"quant_method": "compressed-tensors", "format": self._format, "config_groups": groups, "ignore": ignore}

    def __call__(self, matrix):
        arguments, inputs = self._scheme.weights, self._scheme.input_activations
        rows, depth = matrix.shape
        block = {"tensor": (rows, depth), "channel": (1, depth), "group": (1, arguments.group_size)}
        tiles = _tiles(matrix, *block.get(arguments.strategy, arguments.block_structure))
        scales, zeros = calculate_qparams(tiles.amin(-1), tiles.amax(-1), arguments)
        if arguments.strategy == "tensor":
            scales, zeros = scales.flatten(), zeros.flatten()
        state = {"weight": matrix, "weight_scale": scales.bfloat16(), "weight_zero_point": zeros}
        compressor = BaseCompressor.get_value_from_registry(self._format)
        tensors = compressor.compress(state, self._scheme)
        scales = tensors["weight_scale"]
        wide = {"weight_scale": scales.float()} if scales.is_floating_point() else {}
        exact = compressor.decompress(tensors | wide, self._scheme)["weight"]
        return tensors | ({"input_scale": torch.tensor([_INPUT_SCALE])} if inputs and not inputs.dynamic else {}), exact


def compressed_w8a8(kind, strategy, dynamic=True):
    numbers = {"num_bits": 8, "type": kind, "symmetric": True}
    weights = {"strategy": strategy} | ({"block_structure": [128, 128]} if strategy == "block" else {})
    inputs = {"tensor": {"strategy": "tensor"}, "channel": {"strategy": "token"}}.get(strategy)
    inputs = (inputs or {"strategy": "group", "group_size": 128}) | {"dynamic": dynamic}
    return Compressed(f"{kind}-quantized", numbers | weights, numbers | inputs)


def compressed_int(group, symmetric=True, bits=4):
    sharing = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return Compressed("pack-quantized", {"num_bits": bits, "type": "int", "symmetric": symmetric} | sharing)


def compressed_mxfp4(input_bits=None):
    numbers = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    inputs = input_bits and numbers | {"num_bits": input_bits, "dynamic": True}
    return Compressed("mxfp4-pack-quantized", numbers | {"num_bits": 4}, inputs)


@dataclass(frozen=True)
class Mxfp4:
    """Rounded by compressed-tensors and read by transformers. `blocks` gives gpt-oss's names and shapes."""

    blocks: bool = False
    config = property(lambda self: {"quant_method": "mxfp4"})

    def __call__(self, matrix):
        tensors, _ = compressed_mxfp4()(matrix)
        values, scales = tensors["weight_packed"], tensors["weight_scale"]
        blocks = values.unflatten(1, (-1, 16))
        exact = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)[0].T
        return {"blocks": blocks, "scales": scales} if self.blocks else {
            "weight": values,
            "weight_scale": scales,
        }, exact


@dataclass(frozen=True)
class _Int4:
    """The weights are rounded to the nearest code here, and packed by AutoRound's GPTQ and AWQ exporters.

    `by_vllm` takes vLLM's own packers instead, for a GPU host that has only vLLM.
    """

    group: int
    symmetric: bool
    by_vllm: bool = False

    def __call__(self, matrix):
        groups = matrix.unflatten(1, (-1, self.group))
        low, high = groups.aminmax(dim=-1)
        scales = (groups.abs().amax(-1) / 7 if self.symmetric else (high - low) / 15).bfloat16().float()
        # GPTQ stores a zero point less 1, so it has no room for 0.
        zeros = torch.full_like(scales, 8) if self.symmetric else (-low / scales).round().clamp(1, 15)
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
        exact = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
        if self.by_vllm:
            words, zero_words = self._pack_by_vllm(codes.flatten(1).T.int().contiguous(), zeros.T.int().contiguous())
            return {"qweight": words, "qzeros": zero_words, "scales": scales.T.half()}, exact
        linear = torch.nn.Linear(*matrix.T.shape, bias=False).requires_grad_(False)
        linear.weight.copy_(exact)
        return dict(self._pack(linear, scales, zeros).state_dict()), exact


class Gptq(_Int4):
    @property
    def config(self):
        return {"quant_method": "gptq", "bits": 4, "group_size": self.group, "sym": self.symmetric, "desc_act": False}

    def _pack(self, linear, scales, zeros):
        from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

        packed = QuantLinear(4, self.group, linear.in_features, linear.out_features, bias=False, g_idx=True)
        packed.pack(linear, scales, zeros, device="cpu")
        return packed

    def _pack_by_vllm(self, codes, zeros):
        from vllm.model_executor.layers.quantization.utils.quant_utils import gptq_pack, pack_cols

        return gptq_pack(codes, 4, *codes.shape), pack_cols(zeros - 1, 4, *zeros.shape)


class Awq(_Int4):
    @property
    def config(self):
        settings = {"bits": 4, "group_size": self.group, "zero_point": not self.symmetric, "version": "gemm"}
        return {"quant_method": "awq", **settings}

    def _pack(self, linear, scales, zeros):
        from auto_round.export.export_to_awq.utils import WQLinear_GEMM

        grid = {"scales": scales.T.contiguous(), "zeros": zeros.T.contiguous()}
        return WQLinear_GEMM.from_linear(linear, 4, self.group, device="cpu", **grid)

    def _pack_by_vllm(self, codes, zeros):
        from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack

        return awq_pack(codes, 4, *codes.shape), awq_pack(zeros, 4, *zeros.shape)


class ExactInFp8:
    """A bfloat16 checkpoint that fp8 holds exactly, whether vLLM scales it by tensor, by channel or by block."""

    config = None

    def __call__(self, matrix):
        # Powers of two that differ by row and by block, times codes that reach the largest one in each of them.
        levels = matrix.abs().unflatten(1, (-1, 64)).amax(-1, keepdim=True).div(448).log2().round().exp2()
        codes = (matrix.unflatten(1, (-1, 64)) / levels).clamp(-448, 448).to(torch.float8_e4m3fn).float()
        codes[..., 0] = 448 * matrix[:, ::64].sign()
        exact = (codes * levels).flatten(1)
        return {"weight": exact.bfloat16()}, exact
