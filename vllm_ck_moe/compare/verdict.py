"""Gaps between two sets of scores, the noise floor, and the verdict."""

import math
import statistics
from dataclasses import asdict, dataclass
from typing import Any

from vllm_ck_moe.compare import CompareError
from vllm_ck_moe.compare.scoring import PHASES, Scored, Scores

FLOORS_ALLOWED = 2
# The mean error of rounding a logit of 2 to 4 to bfloat16, in nats. Those of likely tokens are larger.
LEAST_FLOOR = 2**-8
# Past this, the two runs of stock are not the same model, and any plugin would pass.
LARGEST_FLOOR = 1.0
_LARGEST_EXPONENT = 700  # vLLM reports an impossible token as -9999


@dataclass(frozen=True)
class Gap:
    """Absolute differences in the log-probability of the text's tokens, in nats."""

    mean: float
    p99: float
    worst: float
    top1_agreement: float
    stock_perplexity: float
    perplexity: float

    @classmethod
    def between(cls, stock: Scores, other: Scores) -> "Gap":
        gaps = sorted(abs(score.logprob - other[place].logprob) for place, score in stock.items())
        agreement = statistics.fmean(score.best == other[place].best for place, score in stock.items())
        p99 = gaps[math.ceil(0.99 * len(gaps)) - 1]
        return cls(statistics.fmean(gaps), p99, gaps[-1], agreement, _perplexity(stock), _perplexity(other))


def _perplexity(scores: Scores) -> float:
    return math.exp(min(-statistics.fmean(score.logprob for score in scores.values()), _LARGEST_EXPONENT))


@dataclass(frozen=True)
class Phase:
    """Each is a gap from stock."""

    plugin: Gap
    batching: Gap  # of stock's decode from its prefill
    second_stock: Gap | None

    @property
    def floor(self) -> float:
        return max(LEAST_FLOOR, self.batching.mean, self.second_stock.mean if self.second_stock else 0)

    @property
    def ratio(self) -> float:
        return self.plugin.mean / self.floor

    @property
    def passed(self) -> bool:
        return self.ratio <= FLOORS_ALLOWED


@dataclass(frozen=True)
class Verdict:
    tokens: int
    phases: dict[str, Phase]

    @property
    def passed(self) -> bool:
        return all(phase.passed for phase in self.phases.values())

    def as_json(self) -> dict[str, Any]:
        phases = {
            name: {"passed": phase.passed, "ratio": phase.ratio, "floor": phase.floor, **asdict(phase)}
            for name, phase in self.phases.items()
        }
        return {"passed": self.passed, "tokens": self.tokens, "phases": phases}


def judge(stock: Scored, plugin: Scored, second_stock: Scored | None = None) -> Verdict:
    batching = Gap.between(stock.phases["prefill"], stock.phases["decode"])
    phases = {
        name: Phase(
            Gap.between(stock.phases[name], plugin.phases[name]),
            batching,
            Gap.between(stock.phases[name], second_stock.phases[name]) if second_stock else None,
        )
        for name in PHASES
    }
    if batching.mean > LARGEST_FLOOR:
        raise CompareError(
            f"stock's decode is {batching.mean:.3g} nats from its own prefill, which is no noise floor; "
            "--logprobs-mode must be raw_logprobs, its default"
        )
    if (floor := max(phase.floor for phase in phases.values())) > LARGEST_FLOOR:
        raise CompareError(f"the two stock servers are {floor:.3g} nats apart, so they do not run the same model")
    return Verdict(len(stock.phases["prefill"]), phases)


def same_kernels(stock: Scored, plugin: Scored) -> bool:
    """Our kernels round differently from stock's, so equal bits mean that they did not run.

    Only the first passage has a batch to itself; the others may differ from run to run on one server.
    """
    ours = plugin.phases["prefill"]
    return all(score == ours[place] for place, score in stock.phases["prefill"].items() if place.passage == 0)
