"""The plugin's environment variables, and the vLLM releases that it works with."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal, TypeVar, cast, get_args

Mode = Literal["auto", "require", "off"]

DEFAULTS = {"VLLM_CK_MOE": "auto", "VLLM_CK_MOE_PACK": "0", "VLLM_CK_MOE_CONFIGS": ""}
TESTED_VLLM = "0.36"
LOGGER = "vllm.ck_moe"  # Only loggers under "vllm" reach vLLM's log.

_Value = TypeVar("_Value")

_mode: ContextVar[Mode | None] = ContextVar("ck_moe_mode", default=None)
_packing: ContextVar[bool | None] = ContextVar("ck_moe_packing", default=None)


def _read(name: str) -> str:
    return os.environ.get(name) or DEFAULTS[name]


def _parse_mode(value: str) -> Mode:
    if value not in get_args(Mode):
        raise ValueError(f"VLLM_CK_MOE must be auto, require or off, not {value!r}")
    return cast(Mode, value)


def current_mode() -> Mode:
    return _mode.get() or _parse_mode(_read("VLLM_CK_MOE"))


def wants_packing() -> bool:
    """Whether bf16 experts are to be held in 12 bits."""
    if (packing := _packing.get()) is not None:
        return packing
    if (value := _read("VLLM_CK_MOE_PACK")) not in ("0", "1"):
        raise ValueError(f"VLLM_CK_MOE_PACK must be 0 or 1, not {value!r}")
    return value == "1"


def override_mode(mode: str) -> contextlib.AbstractContextManager[None]:
    """Layers built inside follow `mode` for life. The plugin must have been registered under auto or require."""
    return _setting(_mode, _parse_mode(mode))


def override_packing(packing: bool) -> contextlib.AbstractContextManager[None]:
    """Layers built inside are packed, or not, whatever VLLM_CK_MOE_PACK says."""
    return _setting(_packing, packing)


@contextlib.contextmanager
def _setting(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def check_environment() -> None:
    """Raise ValueError for a setting that cannot be honoured."""
    current_mode()
    wants_packing()
    if (folder := _read("VLLM_CK_MOE_CONFIGS")) and not os.path.isdir(os.path.expanduser(folder)):
        raise ValueError(f"VLLM_CK_MOE_CONFIGS must name a folder of tuned tables, but {folder!r} is not a folder")


def version_refusal(vllm_version: str) -> str | None:
    """The plugin leans on private hooks, so it runs only on the release that it was tested with."""
    if vllm_version.split(".")[:2] == TESTED_VLLM.split("."):
        return None
    return f"vLLM {vllm_version} is installed, and this plugin is tested only with vLLM {TESTED_VLLM}.x"
