"""vLLM's gates on ck_moe's kernel at few tokens, where the two compute the same thing."""

import functools
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from ck_moe.gate import GATE_DTYPES, GATE_TOKENS, gate_logits
from vllm_ck_moe.method import CKMethod
from vllm_ck_moe.warmup import warm_up_gate


def take_over(gate: Any, method: CKMethod) -> None:
    """Swap only `forward`, so that hooks, LoRA and the gate's place beside the shared experts stay as they are."""
    # Exact types only: a subclass may compute anything.
    if type(gate) in (GateLinear, ReplicatedLinear) and "forward" not in vars(gate):
        gate.forward = functools.partial(_forward, gate, method)


def _forward(gate: ReplicatedLinear, method: CKMethod, x: torch.Tensor) -> Any:
    # A model may also call its gate from compiled code, which cannot branch on the token count.
    dtype = None if torch.compiler.is_compiling() else _logits_dtype(gate, x)
    if dtype is not None and method.warms_up:
        warm_up_gate(gate.weight, gate.bias, dtype)
    if dtype is None or x.shape[0] > GATE_TOKENS[-1]:
        return type(gate).forward(gate, x)
    logits = gate_logits(x, gate.weight, gate.bias, dtype)
    return (logits, None) if gate.return_bias else logits


def _logits_dtype(gate: ReplicatedLinear, x: torch.Tensor) -> torch.dtype | None:
    """None where vLLM must compute. Read afresh for each call, as models change their gates after building them."""
    if type(gate.quant_method) is not UnquantizedLinearMethod or gate.skip_bias_add:
        return None
    weight = gate.weight  # which vLLM empties on a CPU
    if not (x.ndim == weight.ndim == 2 and x.dtype == weight.dtype in GATE_DTYPES and weight.is_contiguous()):
        return None
    if getattr(gate, "out_dtype", None) in (None, x.dtype):
        return x.dtype
    # vLLM's last resort rounds to 16 bits first, and its CuTe DSL kernel already lets the next one start early.
    return torch.float32 if gate.allow_cublas_router_gemm and not gate.allow_ll_bf16_gemm else None
