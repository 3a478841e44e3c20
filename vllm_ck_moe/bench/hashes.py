"""Gives each kernel the same name in Triton's cache in all the processes of a command."""

import importlib
import pkgutil

from triton.runtime.jit import JITCallable

import ck_moe
from ck_moe.launch import INTERPRETED


def hash_kernels() -> list[str]:
    """Call it before the first launch is traced.

    Triton 3.6's hash of a function depends on which of its callees were hashed before it. So a process that met the
    kernels in another order would miss the cache, and compile them again.
    """
    if INTERPRETED:
        return []
    modules = [importlib.import_module(module.name) for module in pkgutil.walk_packages(ck_moe.__path__, "ck_moe.")]
    return [each.cache_key for module in modules for each in vars(module).values() if isinstance(each, JITCallable)]
