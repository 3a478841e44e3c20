"""Reading MoE checkpoints, with no GPU and no vLLM."""

from ck_moe_weights.config import read_config
from ck_moe_weights.shape import MoEShape

__all__ = ["MoEShape", "read_config"]
