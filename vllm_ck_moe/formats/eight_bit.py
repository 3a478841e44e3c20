"""fp8 and int8 weights, whose checkpoints quantize the activations too."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.platforms import current_platform
from vllm.utils.math_utils import cdiv, round_up

import ck_moe
from vllm_ck_moe.formats.base import Format

PER_TENSOR, PER_CHANNEL = (None, None), (1, None)
_FINEST_BLOCK = 32


class EightBit(Format):
    """Scales for each tensor, channel or block.

    Where a rank's share ends inside a block, vLLM loads the scales on a finer grid, which is exact. The kernels get
    that grid along the intermediate size only.
    """

    scales = "weight_scale"

    def __init__(self, method: Any, format: str, block: Sequence[int | None]) -> None:
        super().__init__(method)
        rows, depth = block
        self._block = w13_block = w2_block = rows, depth
        self._repeats = 1, 1  # cells of the loaded grid in one of the checkpoint's blocks
        if rows and depth:
            grid = self._loaded_grid(rows, depth)
            self._repeats, w13_block, w2_block = (rows // grid[0], depth // grid[1]), (grid[0], depth), (rows, grid[1])
            # Unlike vLLM's own refinement, `before_loading` copes with a partial last block.
            method.weight_block_size, method.moe_block_shape, method.weight_scale_refine = grid, grid, None
        if self.interleaved and rows != 1 and not (method.uses_meta_device and self._block == PER_TENSOR):
            raise ValueError("interleaved gate and up rows need a scale for each row")
        self.scheme = ck_moe.Scheme(format, w13_block, w2_block, self.moe.in_dtype, quantize_inputs=True)

    def _loaded_grid(self, rows: int, depth: int) -> list[int]:
        self.check_cut(math.gcd(depth, _FINEST_BLOCK))
        return [math.gcd(size, self.moe.intermediate_size_per_partition) for size in (rows, depth)]

    def before_loading(self, param: torch.Tensor, loaded: torch.Tensor, shard_id: str) -> torch.Tensor:
        if self._repeats == (1, 1) or getattr(param, "quant_method", None) != "block":
            return loaded
        sizes = self.moe.intermediate_size, self.moe.hidden_dim_unpadded
        for axis, size in zip((-2, -1), sizes[::-1] if shard_id == "w2" else sizes, strict=True):
            loaded = self._refine(loaded, axis, size)
        return loaded

    def _refine(self, scales: torch.Tensor, axis: int, size: int) -> torch.Tensor:
        block, repeats = self._block[axis] or size, self._repeats[axis]
        if scales.shape[axis] != cdiv(size, block):
            raise ValueError(f"{size} weights in blocks of {block} need {cdiv(size, block)} scales, not {scales.shape}")
        return scales.repeat_interleave(repeats, axis).narrow(axis, 0, cdiv(size, block // repeats))

    def kernel_scales(self, matrix: str, loaded: torch.Tensor) -> torch.Tensor:
        if self._block == PER_TENSOR:  # gate and up have a scale each, or share one
            return loaded.reshape(len(loaded), -1, 1).expand(-1, self.moe.w13_num_shards if matrix == "w13" else 1, 1)
        return loaded[:, :, :: self._repeats[1]] if matrix == "w13" else loaded[:, :: self._repeats[0]]

    def loaded_scales(self, matrix: str, scales: torch.Tensor) -> torch.Tensor:
        if self._block == PER_TENSOR:
            return scales[:, :, 0] if matrix == "w13" else scales[:, 0, 0]
        if self._repeats == (1, 1):
            return scales
        return self._refine(scales, -1 if matrix == "w13" else -2, self.moe.hidden_dim)

    def tidy(self, layer: RoutedExperts, matrix: str) -> None:
        # The kernels measure their own. vLLM's loader takes any other value than 1 for a clash of gate and up.
        if (static := getattr(layer, f"{matrix}_input_scale", None)) is not None:
            static.data.fill_(1)


class Fp8(EightBit):
    def __init__(self, method: Any) -> None:
        self.scales = method.weight_scale_name
        super().__init__(method, "fp8", method.weight_block_size or PER_TENSOR)


class CompressedFp8(EightBit):
    holds_biases = False

    def __init__(self, method: Any) -> None:
        unblocked = PER_CHANNEL if method.weight_quant.strategy == "channel" else PER_TENSOR
        super().__init__(method, "fp8", method.weight_block_size or unblocked)


class CompressedInt8(EightBit):
    def __init__(self, method: Any) -> None:
        if method.weight_quant.type != "int":
            raise ValueError(f"vLLM reads these {method.weight_quant.type} weights as integers")
        super().__init__(method, "int8", PER_CHANNEL)


class OnlineFp8(EightBit):
    """A 16-bit checkpoint, which vLLM quantizes one layer at a time."""

    takes_pushes = False

    def __init__(self, method: Any) -> None:
        if method.requantization_source is not None:
            raise ValueError("the checkpoint is requantized as it loads")
        if current_platform.fp8_dtype() != torch.float8_e4m3fn:
            raise ValueError(f"vLLM quantizes to {current_platform.fp8_dtype()} on this device")
        self.scales = method.weight_scale_name
        unblocked = PER_CHANNEL if method.per_out_ch_quant else PER_TENSOR
        super().__init__(method, "fp8", method.weight_block_size or unblocked)

    def _loaded_grid(self, rows: int, depth: int) -> list[int]:
        return [rows, depth]

    def padded_sizes(self, hidden: int, intermediate: int) -> tuple[int, int]:
        """vLLM's quantizer works on whole blocks."""
        step = self._block[1] or 1
        return round_up(hidden, step), round_up(intermediate, step)
