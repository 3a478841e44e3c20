"""Reading and converting MoE checkpoints, with no GPU and no vLLM. Importing this module does not load torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ck_moe_weights.config import read_config
from ck_moe_weights.quantization import QUANTIZATIONS, Quantization, quantization_name
from ck_moe_weights.report import Report
from ck_moe_weights.shape import MoEShape

if TYPE_CHECKING:
    from ck_moe_weights.converter import convert
    from ck_moe_weights.reverter import revert, verify

__all__ = [
    "QUANTIZATIONS",
    "MoEShape",
    "Quantization",
    "Report",
    "convert",
    "quantization_name",
    "read_config",
    "revert",
    "verify",
]

_NEED_TORCH = {"convert": "converter", "revert": "reverter", "verify": "reverter"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)
