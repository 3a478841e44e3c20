"""An adapter for each of vLLM's MoE methods whose weights the kernels can run."""

from typing import Any

from vllm_ck_moe.formats import eight_bit, int4, mxfp4
from vllm_ck_moe.formats.base import Format

# By exact class, as a subclass may load anything. By name, so that only the checkpoint's own method is imported.
ADAPTERS: dict[str, type[Format]] = {
    "UnquantizedFusedMoEMethod": Format,
    "Fp8MoEMethod": eight_bit.Fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": eight_bit.CompressedFp8,
    "CompressedTensorsW8A8Int8MoEMethod": eight_bit.CompressedInt8,
    "Fp8PerTensorOnlineMoEMethod": eight_bit.OnlineFp8,
    "Fp8PerBlockOnlineMoEMethod": eight_bit.OnlineFp8,
    "Fp8PtpcOnlineMoEMethod": eight_bit.OnlineFp8,
    "CompressedTensorsWNA16MoEMethod": int4.CompressedInt4,
    "AutoGPTQMoEMethod": int4.Gptq,
    "AutoAWQMoEMethod": int4.Awq,
    "MoeWNA16Method": int4.MoeWna16,
    "GptOssMxfp4MoEMethod": mxfp4.GptOssMxfp4,
    "Mxfp4MoEMethod": mxfp4.Mxfp4,
    "MarlinMxfp4MoEMethod": mxfp4.Mxfp4,  # DeepSeek-V4's on a Hopper, whichever back end then runs it
    "PackedMxfp4MoEMethod": mxfp4.PackedMxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": mxfp4.PackedMxfp4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": mxfp4.PackedMxfp4,
    "INCMxfp4MoEMethod": mxfp4.PackedMxfp4,
}


def format_of(method: Any) -> Format:
    """Raise ValueError with the reason if the kernels cannot run the method's weights. The method may be changed."""
    kind = type(method)
    if kind.__name__ not in ADAPTERS or not kind.__module__.startswith(("vllm.model_executor.layers.", "vllm.models.")):
        raise ValueError(f"no kernels for the weights of {kind.__name__}")
    if "create_weights" in vars(method):
        raise ValueError("online quantization under VLLM_RELOAD_MODE=direct")
    format = ADAPTERS[kind.__name__](method)
    if method.moe.has_bias and not format.holds_biases:
        raise ValueError(f"{kind.__name__} drops the experts' biases")
    return format
