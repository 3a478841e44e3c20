"""What the rules of thumb assume of a batch."""

from dataclasses import dataclass

import triton

from ck_moe.plans import Problem

_MEMORY_BOUND_GROUP = 96  # tokens for each expert
_KEPT_BYTES = 17e6


@dataclass(frozen=True)
class Load:
    """What uniform routing puts on this rank."""

    tokens: int
    active_experts: float
    group: float  # tokens for each active expert
    weights: float  # in the active experts
    intermediate: int
    keep: bool  # whether the experts' outputs are few enough to stay in L2

    @classmethod
    def expected(cls, problem: Problem, tokens: int) -> "Load":
        chance = min(1.0, problem.top_k / problem.global_experts)
        share = 1 - (1 - chance) ** tokens
        active, each = max(1.0, problem.experts * share), (2 + problem.gated) * problem.hidden * problem.intermediate
        keep = tokens * problem.top_k * problem.hidden * problem.dtype.itemsize <= _KEPT_BYTES
        return cls(tokens, active, tokens * chance / share, active * each, problem.intermediate, keep)

    def slices(self, width: int) -> float:
        """The one-kernel form's busy blocks."""
        return self.active_experts * triton.cdiv(self.intermediate, width)

    def slice_width(self, processors: int) -> int:
        """The widest that still gives most multiprocessors a block: it leaves the fewest partial sums."""
        return next((width for width in (128, 64) if self.slices(width) >= 0.7 * processors), 32)

    def waves(self, blocks: int, processors: int) -> float:
        """Of a grouped GEMM with tiles of 128 tokens and this many weight blocks for each."""
        return self.active_experts * max(1.0, self.group / 128 + 0.5) * blocks / processors

    @property
    def memory_bound(self) -> bool:
        return self.group <= _MEMORY_BOUND_GROUP

    @property
    def one_tile_each(self) -> bool:
        """Whether most experts have exactly one token tile, as the up GEMM assumes when it prefetches."""
        return self.group >= 1.5 and self.memory_bound

    @property
    def routed_tokens(self) -> int:
        return next((most for most in (1, 4) if self.tokens <= most), 0)
