"""What the rules of thumb assume of a batch."""

from dataclasses import dataclass

import triton

from ck_moe.plans import Problem


@dataclass(frozen=True)
class Load:
    """What uniform routing puts on this rank."""

    tokens: int
    active_experts: float
    group: float  # tokens for each active expert
    weights: float  # in the active experts
    intermediate: int

    @classmethod
    def expected(cls, problem: Problem, tokens: int) -> "Load":
        chance = min(1.0, problem.top_k / problem.global_experts)
        share = 1 - (1 - chance) ** tokens
        active, each = max(1.0, problem.experts * share), (2 + problem.gated) * problem.hidden * problem.intermediate
        return cls(tokens, active, tokens * chance / share, active * each, problem.intermediate)

    def slices(self, width: int) -> float:
        """The one-kernel form's busy blocks."""
        return self.active_experts * triton.cdiv(self.intermediate, width)

    @property
    def routed_tokens(self) -> int:
        return next((most for most in (1, 4) if self.tokens <= most), 0)
