"""The tuner's work on the GPU: a challenger is checked against the reference, and timed in turns with the best plan."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

import ck_moe
from ck_moe.chain import scratch_bytes
from ck_moe.plans import Plan
from ck_moe.rule_of_thumb import guess_plan
from vllm_ck_moe.bench.results import one_line
from vllm_ck_moe.bench.shapes import SKEWS
from vllm_ck_moe.bench.target import Target
from vllm_ck_moe.bench.timing import CapturedCalls, Layer, median_us
from vllm_ck_moe.tune.cost import estimate_us
from vllm_ck_moe.tune.random_layer import Batch, RandomLayer

# A plan serves all token counts down to half of its own, so it is also timed on a ragged one.
_SKEWED_SHARE = 0.7
_GRAPH_US, _FEWEST_CALLS, _MOST_CALLS = 3000, 2, 24
_SCREENING_ROUNDS = 2
_LEAST_GAIN = 1.01  # over both routings
_MOST_LOSS = 0.98  # on either
_REPEATS = 8


class Outcome(NamedTuple):
    gain: float = 0.0  # the challenger's speed over the best plan's
    won: bool = False
    fault: str | None = None  # why it is dropped, whatever its speed


class _Captured:
    """One plan on each batch of a token count."""

    def __init__(self, plan: Plan, graphs: list[CapturedCalls], outputs: list[torch.Tensor]) -> None:
        self.plan, self.graphs, self._outputs = plan, graphs, outputs
        self._first_outputs = [output.clone() for output in outputs]

    def is_repeatable(self) -> bool:
        """A race shows in few of its runs."""
        for graph, output, first in list(zip(self.graphs, self._outputs, self._first_outputs, strict=True)) * _REPEATS:
            graph.replay_us()
            if not torch.equal(output, first):
                return False
        return True


class Trials:
    def __init__(self, target: Target, token_counts: Sequence[int], device: str = "cuda") -> None:
        torch.manual_seed(0)
        layer = RandomLayer(target, torch.device(device))
        kinds = [kind for tokens in token_counts for kind in _batch_kinds(target.problem, tokens)]
        batches = layer.batches(kinds)
        self._batches = {tokens: batches[2 * index : 2 * index + 2] for index, tokens in enumerate(token_counts)}
        self._target, self._routes, self._copies = target, (layer.routing, layer.expert_map), layer.cold_copies()
        self._best: dict[int, _Captured] = {}
        self._best_us: dict[int, float] = {}

    def hold(self, tokens: int, plan: Plan) -> float:
        """Make `plan` the one to beat. Returns its microseconds with uniform routing."""
        if tokens not in self._best or self._best[tokens].plan != plan:
            self._best[tokens] = self._capture(tokens, plan)
            self._best_us[tokens] = median_us(self._best[tokens].graphs[:1])[0]
        return self._best_us[tokens]

    def challenge(self, tokens: int, plan: Plan) -> Outcome:
        try:
            challenger = self._capture(tokens, plan)
        except Exception as error:  # Triton's limits on threads and shared memory show only now.
            self._best[tokens].graphs[0].replay_us()  # raises if the plan has left the GPU unusable
            return Outcome(fault=one_line(error))
        graphs = self._best[tokens].graphs + challenger.graphs
        rounds = [[graph.replay_us() for graph in graphs] for _ in range(_SCREENING_ROUNDS)]
        gain, wins = _judged(list(map(min, *rounds)))
        if gain > math.sqrt(_LEAST_GAIN):
            gain, wins = _judged(median_us(graphs))
        if wins and not challenger.is_repeatable():
            return Outcome(fault="its output changes from run to run")
        return Outcome(gain, wins)

    def _capture(self, tokens: int, plan: Plan) -> _Captured:
        """Raises ValueError if the output is wrong."""
        batches = self._batches[tokens]
        size = max(scratch_bytes(self._target.problem, len(batch.workload.x), plan) for batch in batches)
        # NaN, or a plan that skips work could pass on what another left in this memory.
        workspace = batches[0].workload.x.new_full((size,), 255, dtype=torch.uint8)
        outputs = [torch.empty_like(batch.workload.x) for batch in batches]
        graphs = [self._graph(plan, batch, workspace, out) for batch, out in zip(batches, outputs, strict=True)]
        return _Captured(plan, graphs, outputs)

    def _graph(self, plan: Plan, batch: Batch, workspace: torch.Tensor, out: torch.Tensor) -> CapturedCalls:
        on_input = self._target.weight_on_input

        def layer(experts: ck_moe.Experts) -> Layer:
            return lambda x, logits: ck_moe.fused_moe(
                x, experts, logits, *self._routes, weight_on_input=on_input, out=out, workspace=workspace, plan=plan
            )

        graph = CapturedCalls(list(map(layer, self._copies)), batch.workload)
        if not graph.error.within(batch.bound(plan)):
            raise ValueError(
                f"its output is off by {graph.error.overall:.2g}, and {graph.error.worst_row:.2g} in a row"
            )
        return graph


def _batch_kinds(problem: ck_moe.Problem, tokens: int) -> list[tuple[int, float, int]]:
    """The tokens, skew and calls of each graph."""
    fitting = round(_GRAPH_US / estimate_us(problem, tokens, guess_plan(problem, tokens)))
    calls = max(_FEWEST_CALLS, min(_MOST_CALLS, fitting))
    return [(tokens, SKEWS["uniform"], calls), (math.ceil(_SKEWED_SHARE * tokens), SKEWS["skewed"], calls)]


def _judged(times: list[float]) -> tuple[float, bool]:
    """From the best plan's two times, then the challenger's: the gain, and whether it wins."""
    gains = [best / challenger for best, challenger in zip(times[:2], times[2:], strict=True)]
    gain = statistics.geometric_mean(gains)
    return gain, gain >= _LEAST_GAIN and min(gains) >= _MOST_LOSS
