"""What the kernels need to know of a device, and how one is launched or recorded."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from ck_moe.constants import CompileTime, as_constants

INTERPRETED: bool = triton.knobs.runtime.interpret
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Device:
    arch: str  # "sm90", "gfx942" or "interpreter"
    processors: int
    shared_memory: int  # bytes that one block may use

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm90"

    @property
    def predates_fp8(self) -> bool:
        """Triton refuses the type on such a GPU."""
        return self.arch.startswith("sm") and int(self.arch[2:]) < 89

    def check_fp8(self, name: str, dtype: torch.dtype) -> None:
        if dtype == torch.float8_e4m3fn and self.predates_fp8:
            raise ValueError(f"{name} float8_e4m3fn needs sm89 or later, and this GPU is {self.arch}")


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]

    def compile(self) -> Any:
        return self.kernel.warmup(*self.args, grid=self.grid, **self.options)


_recording: ContextVar[tuple[Device, list[Launch]] | None] = ContextVar("ck_moe_recording", default=None)


@contextlib.contextmanager
def recording(device: Device) -> Iterator[list[Launch]]:
    """Collect the launches that `device` would get, and run none. They can be compiled without a GPU."""
    launches: list[Launch] = []
    token = _recording.set((device, launches))
    try:
        yield launches
    finally:
        _recording.reset(token)


def is_live() -> bool:
    """Whether launches reach a GPU."""
    return not INTERPRETED and _recording.get() is None


def describe(device: torch.device) -> Device:
    return record[0] if (record := _recording.get()) else _describe(device)


@functools.cache
def _describe(device: torch.device) -> Device:
    if INTERPRETED:
        return Device("interpreter", processors=4, shared_memory=1 << 20)
    if device.type != "cuda":
        raise ValueError(
            f"ck_moe needs GPU tensors, not {device.type} ones; "
            "to interpret the kernels on the CPU, set TRITON_INTERPRET=1 before importing it"
        )
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Device(card.gcnArchName.split(":")[0], card.multi_processor_count, card.shared_memory_per_block)
    shared_memory = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Device(f"sm{card.major}{card.minor}", card.multi_processor_count, shared_memory)


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    """On Hopper a kernel may start while the one before it runs, so each must call `wait_for_inputs`."""
    if describe(device).is_hopper:
        options["launch_pdl"] = True
    else:
        options.pop("maxnreg", None)
    if not INTERPRETED:
        args = tuple(as_constants(arg) if isinstance(arg, CompileTime) else arg for arg in args)
    if record := _recording.get():
        record[1].append(Launch(kernel, grid, args, options))
        return
    # Triton launches on the current GPU, wherever the tensors are.
    with torch.cuda.device(-1 if INTERPRETED else device):
        kernel[grid](*args, **options)


def keeping_loads_in_flight(warps: int) -> dict[str, int]:
    """Launch options. Left to itself, ptxas saves registers by waiting for some loads before it asks for the rest."""
    return {"num_warps": warps, "maxnreg": min(255, 2048 // warps)}


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous and 16-byte aligned, so that neither strides nor addresses call for another compilation."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def dense_or_none(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else dense(tensor)


def check_apart(out: torch.Tensor, **inputs: torch.Tensor) -> None:
    """For contiguous tensors that some blocks still read while others write `out`."""
    for name, tensor in inputs.items():
        if not out.is_meta and -tensor.nbytes < tensor.data_ptr() - out.data_ptr() < out.nbytes:
            raise ValueError(f"out must not overlap {name}")
