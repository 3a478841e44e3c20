"""Reading MoE checkpoints, with no GPU and no vLLM."""

from ck_moe_weights.config import read_config
from ck_moe_weights.quantization import QUANTIZATIONS, Quantization, quantization_name
from ck_moe_weights.shape import MoEShape

__all__ = ["QUANTIZATIONS", "MoEShape", "Quantization", "quantization_name", "read_config"]
