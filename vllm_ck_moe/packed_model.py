"""What a model with 12-bit layers needs of its own `load_weights`."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

from vllm_ck_moe.formats.twelve_bit import TwelveBit
from vllm_ck_moe.packing import BATCH

Weights = Iterable[tuple[str, Any]]

_GPT_OSS_STACK = re.compile(r"(.*\.mlp\.experts)\.((?:gate_up|down)_proj(?:_bias)?)")


def adapt_load_weights(model: Any) -> None:
    shifts = {
        name.removesuffix(TwelveBit.scales) + TwelveBit.values: name
        for name, _ in model.named_parameters()
        if name.endswith(TwelveBit.scales)
    }
    if not shifts:
        return
    load_weights = model.load_weights
    gpt_oss = any(isinstance(module, GptOssRoutedExperts) for module in model.modules())

    def load_and_pack(weights: Weights, *args: Any, **kwargs: Any) -> set[str] | None:
        try:
            loaded = load_weights(_expert_by_expert(weights) if gpt_oss else weights, *args, **kwargs)
        finally:
            BATCH.flush()  # or rows left by a failed load would land on the next one's
        if loaded is None:
            return None
        names = set(loaded)  # vLLM reports any parameter that is missing from these.
        return names | {shift for values, shift in shifts.items() if values in names}

    model.load_weights = load_and_pack


def _expert_by_expert(weights: Weights) -> Iterator[tuple[str, Any]]:
    """gpt-oss copies whole stacks straight into its parameters, but gives single experts to their weight loader."""
    for name, tensor in weights:
        if stack := _GPT_OSS_STACK.fullmatch(name):
            yield from ((f"{stack[1]}.{expert}.{stack[2]}", part) for expert, part in enumerate(tensor.unbind()))
        else:
            yield name, tensor
