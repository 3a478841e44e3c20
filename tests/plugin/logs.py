"""What an engine on a GPU logs about the plugin, with vLLM's JIT monitor set to warn."""

import re
import sys

from triton.runtime import KernelInterface

import ck_moe


def plugin_lines(log):
    return [line for line in log.splitlines() if "ck-moe" in line or "during inference" in line]


def assert_ran_warmed_up(log):
    assert "ck-moe runs 2 of 2 MoE layers" in log
    assert "ck-moe routing and experts, fused" in log
    assert "ck-moe warmed up its kernels" in log  # logged from inside the layer's forward pass
    assert "JIT monitor activated" in log
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{ck_moe.__name__}.")]
    ours = {name for module in modules for name, value in vars(module).items() if isinstance(value, KernelInterface)}
    assert not ours & set(re.findall(r"JIT compilation during inference: (\w+)", log))
