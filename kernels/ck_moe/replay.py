"""Launch a chain of kernels from a cached script, at a fraction of the host time that working it out takes.

Outside a CUDA graph the host is the bottleneck of a short prefill, and every layer of a model makes the same launches
at other addresses. So a chain runs once on stand-in tensors, and later calls only fill in addresses.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ck_moe.launch import Device, Launch, describe, is_live, recording

Operands = Sequence[torch.Tensor | None]
# Takes its facts, then the operands, which are contiguous. It may make views and launches, and nothing else.
Chain = Callable[..., None]
Signature = tuple[tuple[torch.Size, torch.dtype] | None, ...]


class _Address(NamedTuple):
    """All that a launch asks of a descriptor's tensor."""

    value: int

    def data_ptr(self) -> int:
        return self.value


class Step(NamedTuple):
    launch: Launch
    # Position among the arguments, field if that argument is a named tuple, operand, and byte offset into it.
    blanks: list[tuple[int, str | None, int, int]]

    def arguments(self, addresses: Sequence[int]) -> list[Any]:
        filled = list(self.launch.args)
        for position, field, operand, offset in self.blanks:
            if field:
                filled[position] = filled[position]._replace(**{field: addresses[operand] + offset})
            elif isinstance(filled[position], TensorDescriptor):
                filled[position] = copy.copy(filled[position])
                filled[position].base = _Address(addresses[operand] + offset)
            else:
                filled[position] = addresses[operand] + offset
        return filled


def signature_of(operands: Operands) -> Signature:
    return tuple(None if tensor is None else (tensor.shape, tensor.dtype) for tensor in operands)


def write_script(chain: Chain, facts: tuple[Any, ...], signature: Signature, device: Device) -> list[Step]:
    stand_ins = [None if kind is None else torch.empty(kind[0], dtype=kind[1], device="meta") for kind in signature]
    operand_of = {tensor.untyped_storage(): index for index, tensor in enumerate(stand_ins) if tensor is not None}
    with recording(device) as launches:
        chain(facts, *stand_ins)
    steps = [Step(launch, []) for launch in launches]
    for launch, blanks in steps:
        for position, argument in enumerate(launch.args):
            for field, view in _views(argument).items():
                if isinstance(view, torch.Tensor):
                    offset = int(view.storage_offset()) * view.element_size()
                    blanks.append((position, field, operand_of[view.untyped_storage()], offset))
    return steps


def _views(argument: Any) -> dict[str | None, Any]:
    if hasattr(type(argument), "_asdict"):
        return argument._asdict()
    return {None: argument.base if isinstance(argument, TensorDescriptor) else argument}


@functools.lru_cache(maxsize=1024)
def _compiled_script(
    chain: Chain, facts: tuple[Any, ...], signature: Signature, device: torch.device
) -> list[tuple[Callable[..., None], Step]]:
    steps = write_script(chain, facts, signature, describe(device))
    return [(step.launch.compile()[(*step.launch.grid, 1, 1)[:3]], step) for step in steps]


def run_chain(chain: Chain, facts: tuple[Any, ...], operands: Operands, device: torch.device) -> None:
    """Has the effect of `chain(facts, *operands)`."""
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in operands]
    if not is_live() or any(address % 16 for address in addresses):  # scripts are compiled for aligned operands
        chain(facts, *operands)
        return
    with torch.cuda.device(device):
        for run, step in _compiled_script(chain, facts, signature_of(operands), device):
            run(*step.arguments(addresses))
