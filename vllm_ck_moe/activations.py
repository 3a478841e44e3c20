"""A vLLM activation name and its parameters, read the way vLLM's own experts read them."""

from dataclasses import dataclass

from ck_moe import Activation


@dataclass(frozen=True)
class ActivationSpec:
    """What a model asks for. Most names ignore most of the parameters."""

    name: str = "silu"
    limit: float | None = None
    alpha: float | None = None
    beta: float | None = None
    situ_beta: float | None = None
    situ_linear_beta: float | None = None

    @property
    def interleaved(self) -> bool:
        """Whether gate and up rows alternate in w13."""
        return self.name == "swigluoai"

    def resolve(self) -> Activation:
        """Raise ValueError if the kernels cannot compute it."""
        match self.name:
            case "silu" | "swiglustep":
                return Activation.named(self.name, self.limit)
            case "swigluoai_uninterleave":
                if self.limit is None:
                    raise ValueError(f"activation {self.name!r} needs a limit")
                # Unlike swigluoai, whose constants are fixed, this defaults to a plain clamped SiLU.
                return Activation.named(
                    self.name, self.limit, 1.0 if self.alpha is None else self.alpha, self.beta or 0
                )
            case "situ":
                capped = self.situ_linear_beta is not None and self.situ_linear_beta > 0
                return Activation.named(
                    "situ", gate_cap=self.situ_beta, up_cap=self.situ_linear_beta if capped else None
                )
            case _:
                return Activation.named(self.name)
