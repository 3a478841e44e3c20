"""Spares Triton's interpreter two kinds of work that change no result. It needs no vLLM."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from triton.runtime import interpreter


@functools.cache
def skip_wasted_work() -> None:
    builder = interpreter.interpreter_builder
    # It checks each integer operation for overflow, then drops the answer unless it is debugging.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches triton.language anew for each call of a device function, though patches last until the launch ends.
    launch, patch = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched_for: dict[str, Any] = {}

    def launch_afresh(*args: Any, **kwargs: Any) -> None:
        patched_for.clear()
        launch(*args, **kwargs)

    def patch_once(function: Callable[..., Any]) -> Any:
        if function.__module__ not in patched_for:
            patched_for[function.__module__] = patch(function)
        return patched_for[function.__module__]

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_afresh, patch_once
