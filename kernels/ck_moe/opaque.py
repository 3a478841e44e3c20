"""Lets torch.compile trace a public op: its launches become one custom op, which the compiler does not look into."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import torch

Arguments = ParamSpec("Arguments")


def opaque(*written: str) -> Callable[[Callable[Arguments, None]], Callable[Arguments, None]]:
    """For a function of tensors, numbers and lists of them, whose only effect is on the `written` arguments."""

    def decorate(function: Callable[Arguments, None]) -> Callable[Arguments, None]:
        op = torch.library.custom_op(f"ck_moe::{function.__name__.lstrip('_')}", function, mutates_args=written)

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
            # An eager call skips the dispatcher, which would double its host time.
            (op if torch.compiler.is_compiling() else function)(*args, **kwargs)

        return call

    return decorate
