"""mxfp4 weights. The activations keep their 16 bits whatever the checkpoint allows, as with vLLM on Hopper."""

from typing import Any

from vllm.utils.math_utils import round_up

import ck_moe
from vllm_ck_moe.formats.base import Format

_GROUP = 32


class Mxfp4(Format):
    scales = "weight_scale"

    def __init__(self, method: Any) -> None:
        super().__init__(method)
        self.scheme = ck_moe.Scheme("mxfp4", (1, _GROUP), (1, _GROUP), self.moe.in_dtype)
        self.check_hidden(_GROUP)
        self.check_cut(_GROUP)


class PackedMxfp4(Mxfp4):
    values = "weight_packed"


class GptOssMxfp4(Mxfp4):
    """gpt-oss deals out whole groups, so the last ranks may get fewer and keep zeros in the rest."""

    def check_cut(self, step: int) -> None:
        if self.moe.intermediate_size % step:
            super().check_cut(step)

    def padded_sizes(self, hidden: int, intermediate: int) -> tuple[int, int]:
        return hidden, round_up(intermediate, _GROUP)
