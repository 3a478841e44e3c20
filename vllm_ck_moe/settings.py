"""The plugin's environment variables, and the vLLM releases that it works with."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal, cast, get_args

Mode = Literal["auto", "require", "off"]

DEFAULTS = {"VLLM_CK_MOE": "auto", "VLLM_CK_MOE_PACK": "0", "VLLM_CK_MOE_CONFIGS": ""}
TESTED_VLLM = "0.36"
LOGGER = "vllm.ck_moe"  # Only loggers under "vllm" reach vLLM's log.

_override: ContextVar[Mode | None] = ContextVar("ck_moe_mode", default=None)


def _read(name: str) -> str:
    return os.environ.get(name) or DEFAULTS[name]


def _parse_mode(value: str) -> Mode:
    if value not in get_args(Mode):
        raise ValueError(f"VLLM_CK_MOE must be auto, require or off, not {value!r}")
    return cast(Mode, value)


def current_mode() -> Mode:
    return _override.get() or _parse_mode(_read("VLLM_CK_MOE"))


@contextlib.contextmanager
def override_mode(mode: str) -> Iterator[None]:
    """Layers built inside follow `mode` for life. The plugin must have been registered under auto or require."""
    token = _override.set(_parse_mode(mode))
    try:
        yield
    finally:
        _override.reset(token)


def check_environment() -> None:
    """Raise ValueError for a setting that cannot be honoured."""
    current_mode()
    if (pack := _read("VLLM_CK_MOE_PACK")) != "0":
        raise ValueError(f"VLLM_CK_MOE_PACK={pack}, but this release has no 12-bit weights; unset it or set it to 0")
    if (folder := _read("VLLM_CK_MOE_CONFIGS")) and not os.path.isdir(os.path.expanduser(folder)):
        raise ValueError(f"VLLM_CK_MOE_CONFIGS must name a folder of tuned tables, but {folder!r} is not a folder")


def version_refusal(vllm_version: str) -> str | None:
    """The plugin leans on private hooks, so it runs only on the release that it was tested with."""
    if vllm_version.split(".")[:2] == TESTED_VLLM.split("."):
        return None
    return f"vLLM {vllm_version} is installed, and this plugin is tested only with vLLM {TESTED_VLLM}.x"
