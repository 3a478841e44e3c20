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
from vllm_ck_moe.bench.hashes import hash_kernels
from vllm_ck_moe.bench.results import one_line
from vllm_ck_moe.bench.shapes import SKEWS
from vllm_ck_moe.bench.target import Target
from vllm_ck_moe.bench.timing import InPlaceCalls, Layer, median_us
from vllm_ck_moe.tune.cost import estimate_us
from vllm_ck_moe.tune.random_layer import Batch, RandomLayer

# A plan serves all token counts down to half of its own, so it is also timed on a ragged one.
_SKEWED_SHARE = 0.7
_GRAPH_US, _FEWEST_CALLS, _MOST_CALLS = 1500, 2, 24
_SCREENING_ROUNDS = 2
_LEAST_GAIN = 1.01  # over both routings
_MOST_LOSS = 0.98  # on either
_CLEAR_LOSS = 0.96  # on either, even in a rough timing
_REPEATS = 8


class Outcome(NamedTuple):
    gain: float = 0.0  # the challenger's speed over the best plan's
    won: bool = False
    fault: str | None = None  # why it is dropped, whatever its speed


class _Contender:
    """One plan on the batches of a token count. Each is captured and checked when it is first needed."""

    def __init__(self, plan: Plan, workspace: torch.Tensor) -> None:
        self.plan, self.workspace = plan, workspace
        self.graphs: list[InPlaceCalls] = []
        self.microseconds = math.nan  # with uniform routing
        self._outputs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def add(self, graph: InPlaceCalls, output: torch.Tensor) -> None:
        self.graphs.append(graph)
        self._outputs.append((output, output.clone()))

    def is_repeatable(self) -> bool:
        """A race shows in few of its runs."""
        for graph, (output, first) in list(zip(self.graphs, self._outputs, strict=True)) * _REPEATS:
            graph.replay_us()
            if not torch.equal(output, first):
                return False
        return True


class Trials:
    def __init__(self, target: Target, token_counts: Sequence[int], device: str = "cuda") -> None:
        hash_kernels()
        torch.manual_seed(0)
        layer = RandomLayer(target, torch.device(device))
        kinds = [kind for tokens in token_counts for kind in _batch_kinds(target.problem, tokens)]
        batches = layer.batches(kinds)
        self._batches = {tokens: batches[2 * index : 2 * index + 2] for index, tokens in enumerate(token_counts)}
        self._target, self._routes, self._copies = target, (layer.routing, layer.expert_map), layer.cold_copies()
        self._best: dict[int, _Contender] = {}
        del layer
        torch.cuda.empty_cache()  # of the plain weights and the reference's temporaries

    def hold(self, tokens: int, plan: Plan) -> float:
        """Make `plan` the one to beat. Returns its microseconds with uniform routing."""
        if tokens not in self._best or self._best[tokens].plan != plan:
            best = self._contender(tokens, plan)
            for batch in self._batches[tokens]:
                self._capture(best, batch)
            best.microseconds = median_us(best.graphs[:1])[0]
            self._best[tokens] = best
        return self._best[tokens].microseconds

    def challenge(self, tokens: int, plan: Plan) -> Outcome:
        """A winner becomes the one to beat."""
        try:
            return self._contest(tokens, self._contender(tokens, plan))
        except Exception as error:  # Triton's limits on threads and shared memory show only now.
            self._best[tokens].graphs[0].replay_us()  # raises if the plan has left the GPU unusable
            return Outcome(fault=one_line(error))

    def _contest(self, tokens: int, challenger: _Contender) -> Outcome:
        best, gains = self._best[tokens], []
        for batch, rival in zip(self._batches[tokens], best.graphs, strict=True):
            gains.append(_rough_gain(rival, self._capture(challenger, batch)))
            if gains[-1] < _CLEAR_LOSS:
                break
        gain = statistics.geometric_mean(gains)
        if min(gains) < _CLEAR_LOSS or gain <= math.sqrt(_LEAST_GAIN):
            return Outcome(gain)
        times = median_us(best.graphs + challenger.graphs)
        gain, wins = _judged(times)
        if wins:
            if not challenger.is_repeatable():
                return Outcome(fault="its output changes from run to run")
            self._best[tokens], challenger.microseconds = challenger, times[2]
        return Outcome(gain, wins)

    def _contender(self, tokens: int, plan: Plan) -> _Contender:
        inputs = [batch.workload.x for batch in self._batches[tokens]]
        size = max(scratch_bytes(self._target.problem, len(x), plan) for x in inputs)
        # NaN, or a plan that skips work could pass on what another left in this memory.
        return _Contender(plan, inputs[0].new_full((size,), 255, dtype=torch.uint8))

    def _capture(self, contender: _Contender, batch: Batch) -> InPlaceCalls:
        """Raises ValueError if the output is wrong."""
        plan, workspace, out = contender.plan, contender.workspace, torch.empty_like(batch.workload.x)
        # The calls must not refer to what holds their graph, or its memory would wait for the garbage collector.
        routes, on_input = self._routes, self._target.weight_on_input

        def layer(experts: ck_moe.Experts) -> Layer:
            return lambda x, logits: ck_moe.fused_moe(
                x, experts, logits, *routes, weight_on_input=on_input, out=out, workspace=workspace, plan=plan
            )

        graph = InPlaceCalls(list(map(layer, self._copies)), batch.workload)
        if not graph.error.within(batch.bound(plan)):
            raise ValueError(
                f"its output is off by {graph.error.overall:.2g}, and {graph.error.worst_row:.2g} in a row"
            )
        contender.add(graph, out)
        return graph


def _batch_kinds(problem: ck_moe.Problem, tokens: int) -> list[tuple[int, float, int]]:
    """The tokens, skew and calls of each graph."""
    fitting = round(_GRAPH_US / estimate_us(problem, tokens, guess_plan(problem, tokens)))
    calls = max(_FEWEST_CALLS, min(_MOST_CALLS, fitting))
    return [(tokens, SKEWS["uniform"], calls), (math.ceil(_SKEWED_SHARE * tokens), SKEWS["skewed"], calls)]


def _rough_gain(best: InPlaceCalls, challenger: InPlaceCalls) -> float:
    rounds = [(best.replay_us(), challenger.replay_us()) for _ in range(_SCREENING_ROUNDS)]
    best_us, challenger_us = map(min, *rounds)
    return best_us / challenger_us


def _judged(times: list[float]) -> tuple[float, bool]:
    """From the best plan's two times, then the challenger's: the gain, and whether it wins."""
    gains = [best / challenger for best, challenger in zip(times[:2], times[2:], strict=True)]
    gain = statistics.geometric_mean(gains)
    return gain, gain >= _LEAST_GAIN and min(gains) >= _MOST_LOSS
