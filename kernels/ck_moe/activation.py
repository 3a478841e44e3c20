"""The activation between an expert's two GEMMs."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from ck_moe.constants import CompileTime
from ck_moe.primitives import sigmoid

_GPT_OSS = {"limit": 7.0, "alpha": 1.702, "beta": 1.0}
# name -> kind, and the parameters that it takes with their defaults
_GATED: dict[str, tuple[str, dict[str, float] | dict[str, None]]] = {
    "silu": ("silu", {"limit": None}),
    "gelu": ("gelu", {}),
    "gelu_tanh": ("gelu_tanh", {}),
    "relu2": ("relu2", {}),
    "swigluoai": ("silu", _GPT_OSS),
    "swigluoai_uninterleave": ("silu", _GPT_OSS),
    "swiglustep": ("swiglustep", {"limit": 7.0}),
    "situ": ("situ", {"gate_cap": None, "up_cap": None}),
}
_GATE_ONLY = {f"{kind}_no_mul": kind for kind in ("silu", "gelu", "gelu_tanh", "relu2")}


@dataclass(frozen=True)
class Activation(CompileTime):
    """A compile-time description of f(gate, up). docs/library.md gives the formulas."""

    kind: str = "silu"
    gated: bool = True
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0
    gate_cap: float | None = None
    up_cap: float | None = None

    @classmethod
    def named(
        cls,
        name: str,
        limit: float | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        gate_cap: float | None = None,
        up_cap: float | None = None,
    ) -> "Activation":
        """Build from one of vLLM's names; a parameter left at None takes that name's default."""
        if name not in _GATED and name not in _GATE_ONLY:
            raise ValueError(f"unknown activation {name!r}; choose from {', '.join([*_GATED, *_GATE_ONLY])}")
        kind, defaults = _GATED[name] if name in _GATED else (_GATE_ONLY[name], {})
        chosen = {key: value for key, value in defaults.items() if value is not None}
        given = {"limit": limit, "alpha": alpha, "beta": beta, "gate_cap": gate_cap, "up_cap": up_cap}
        for key, value in given.items():
            if value is None:
                continue
            if key not in defaults:
                raise ValueError(f"activation {name!r} takes no {key}")
            if math.isnan(value) or (key not in ("alpha", "beta") and value <= 0):
                raise ValueError(f"activation {name!r} cannot have {key}={value}")
            chosen[key] = float(value)
        if kind == "situ" and gate_cap is None:
            raise ValueError("activation 'situ' needs gate_cap")
        return cls(kind, name in _GATED, **chosen)


@triton.jit
def _soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP * tanh(x / CAP). Near zero the exponential form cancels, so a series takes over."""
    z = x * (1.0 / CAP)
    square = z * z
    series = z * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0)))
    return CAP * tl.where(square < 0.01, series, 2.0 * sigmoid(2.0 * z) - 1.0)


@triton.jit
def _at_most(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return x if LIMIT is None else tl.where(x > LIMIT, LIMIT, x)  # unlike minimum, this keeps NaN


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.kind == "silu":
        gate = _at_most(gate, ACTIVATION.limit)
        y = gate * sigmoid(gate * ACTIVATION.alpha)
    elif ACTIVATION.kind == "swiglustep":
        y = _at_most(gate * sigmoid(gate), ACTIVATION.limit)
    elif ACTIVATION.kind == "gelu":
        y = 0.5 * gate * (1.0 + tl.erf(gate * 0.7071067811865476))
    elif ACTIVATION.kind == "gelu_tanh":
        y = gate * sigmoid(1.5957691216057308 * gate * (1.0 + 0.044715 * gate * gate))
    elif ACTIVATION.kind == "relu2":
        y = tl.where(gate < 0, 0.0, gate * gate)
    else:
        tl.static_assert(ACTIVATION.kind == "situ")
        y = _soft_cap(gate, ACTIVATION.gate_cap) * sigmoid(gate)
    if ACTIVATION.gated:
        if ACTIVATION.limit is not None:
            up = -_at_most(-_at_most(up, ACTIVATION.limit), ACTIVATION.limit)
        if ACTIVATION.up_cap is not None:
            up = _soft_cap(up, ACTIVATION.up_cap)
        if ACTIVATION.beta != 0:
            up += ACTIVATION.beta
        y *= up
    return y
