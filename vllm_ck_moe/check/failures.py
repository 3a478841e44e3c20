"""vLLM's many ways of failing to build a model, each as one line."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import pydantic

from vllm_ck_moe.check.checkpoint import unreadable_shard

_LONGEST = 400


@contextmanager
def explained(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A model's code raises whatever a wrong config leads it to.
        causes = _cause(error).removesuffix("."), *getattr(error, "__notes__", ()), unreadable_shard(model)
        raise ValueError(f"{model}: {'; '.join(filter(None, causes))}") from error


def _cause(error: Exception) -> str:
    message = str(error)
    if isinstance(error, pydantic.ValidationError):
        first = error.errors()[0]
        message = " ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
    if "trust_remote_code" in message:
        return "vLLM can build it only with code from the checkpoint, which check never runs"
    message = " ".join(message.split()).partition(" Supported architectures:")[0]
    if len(message) > _LONGEST:
        message = message[:_LONGEST] + "..."
    if isinstance(error, ValueError):
        return message
    # Many are bare assertions, such as those on the tensor-parallel size.
    place = traceback.extract_tb(error.__traceback__)[-1]
    said = f"{type(error).__name__}: {message}" if message else f"{type(error).__name__} at `{place.line}`"
    return f"vLLM cannot build it as configured: {said} (ck-moe check --verbose shows where)"
