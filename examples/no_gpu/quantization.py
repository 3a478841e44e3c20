"""What vLLM needs of a GPU to load quantized experts: the ops of `--quantization fp8`, and a compute capability."""

from types import SimpleNamespace

import torch
from vllm.platforms.interface import DeviceCapability

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


@torch.library.custom_op("_C::static_scaled_fp8_quant", mutates_args=["out"])
def _to_fp8(out: torch.Tensor, values: torch.Tensor, scale: torch.Tensor, group_shape: list[int] | None) -> None:
    out.copy_((values.float() / scale).clamp(-_LARGEST, _LARGEST))


@torch.library.custom_op("_C::dynamic_per_token_scaled_fp8_quant", mutates_args=["out", "scale"])
def _rows_to_fp8(out: torch.Tensor, values: torch.Tensor, scale: torch.Tensor, bound: torch.Tensor | None) -> None:
    scale.copy_(values.float().abs().amax(-1, keepdim=True).clamp(min=1 / 512) / _LARGEST)
    _to_fp8(out, values, scale, None)


def admit_awq() -> None:
    """vLLM's fallback for AWQ sizes that Marlin refuses asks for a GPU before it is built."""
    from vllm.model_executor.layers.quantization import moe_wna16

    moe_wna16.current_platform = SimpleNamespace(get_device_capability=lambda: DeviceCapability(9, 0))
