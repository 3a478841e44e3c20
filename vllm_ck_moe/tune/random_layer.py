"""Random weights for a target, and batches with their right answers."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import ck_moe
from ck_moe import reference
from ck_moe.plans import Plan
from ck_moe.weights import Matrices
from ck_moe_weights import Quantization
from vllm_ck_moe.bench.codes import WEIGHT_SPREAD, random_stack
from vllm_ck_moe.bench.target import Target
from vllm_ck_moe.bench.workload import Workload, copies_to_stay_cold, draw_logits, normal

# Of the error that quantizing the activations brings in the reference. The kernels round at other points.
_ROUNDING_ALLOWANCE = 1.1


@dataclass(frozen=True)
class Batch:
    workload: Workload
    quantizing_error: reference.RelativeError | None  # the reference's own, where the scheme allows it

    def bound(self, plan: Plan) -> reference.RelativeError:
        if self.quantizing_error is None or not getattr(plan, "quantize", False):
            return reference.PROMISED_ERROR
        pairs = zip(self.quantizing_error, reference.PROMISED_ERROR, strict=True)
        return reference.RelativeError(*(_ROUNDING_ALLOWANCE * rounding + rest for rounding, rest in pairs))


class RandomLayer:
    def __init__(self, target: Target, device: torch.device) -> None:
        self._target, self._device = target, device
        self.routing, self.expert_map = target.routing_on(device), target.expert_map(device)
        problem = target.problem
        self._normal = functools.partial(normal, dtype=problem.dtype, device=device)
        self._scheme = None if problem.scheme == ck_moe.TWELVE_BIT else problem.scheme
        self._weights = [self._stack(index) for index in range(2)]
        self._biases: dict[str, Any] = {
            name: self._normal(problem.experts, layout.halves * layout.rows, std=WEIGHT_SPREAD)
            for name, layout in zip(("w13_bias", "w2_bias"), target.layouts, strict=True)
            if target.expert_bias
        }

    def _stack(self, index: int) -> Any:
        layout, count, scheme = self._target.layouts[index], self._target.problem.experts, self._scheme
        if scheme is None:
            return self._normal(count, layout.halves * layout.rows, layout.depth, std=WEIGHT_SPREAD)
        quantization = Quantization(scheme.format, (scheme.w13_block, scheme.w2_block)[index], scheme.zero_points)
        return random_stack(quantization, (count, layout.halves, layout.rows, layout.depth), scheme.dtype, self._device)

    def cold_copies(self) -> list[ck_moe.Experts]:
        """Enough of them that a call finds none of its weights in L2."""
        problem, activation, (w13, w2) = self._target.problem, self._target.activation, self._weights
        pack = problem.scheme != self._scheme
        first = ck_moe.prepare_experts(w13, w2, activation, scheme=self._scheme, pack=pack, **self._biases)

        def copy() -> ck_moe.Experts:
            up, down = (
                Matrices._make(part if part is None else part.clone() for part in matrices)
                for matrices in (first.up, first.down)
            )
            return ck_moe.Experts.of(up, down, problem.hidden, problem.intermediate, activation, problem.scheme)

        return [first, *(copy() for _ in range(copies_to_stay_cold(first.w13.nbytes + first.w2.nbytes) - 1))]

    def batches(self, kinds: Sequence[tuple[int, float, int]]) -> list[Batch]:
        """One for each token count, skew and number of calls. Every row of the last call has its answer."""
        problem, counts = self._target.problem, [tokens for tokens, *_ in kinds]
        x = self._normal(max(counts), problem.hidden)
        logits = [
            [draw_logits(self.routing, (tokens, problem.global_experts), skew, x)[0] for _ in range(calls)]
            for tokens, skew, calls in kinds
        ]
        # The reference is slow, and passes over the weights once for all.
        inputs = torch.cat([x[:tokens] for tokens in counts]), torch.cat([calls[-1] for calls in logits])
        exact = self._answer(*inputs).split(counts)
        errors: list[reference.RelativeError | None] = [None] * len(kinds)
        if self._scheme and self._scheme.quantize_inputs:
            rounded = self._answer(*inputs, input_groups=tuple(layout.panel for layout in problem.packed_layouts))
            errors = list(map(reference.relative_error, rounded.split(counts), exact))
        return [
            Batch(Workload(x[:tokens], calls, 0.0, torch.arange(tokens, device=x.device), answer), error)
            for tokens, calls, answer, error in zip(counts, logits, exact, errors, strict=True)
        ]

    def _answer(self, x: torch.Tensor, logits: torch.Tensor, **options: Any) -> torch.Tensor:
        twin: Any = reference.quantized_experts if self._scheme else reference.fused_experts
        weights = *self._weights, *filter(None, [self._scheme])
        routes = *reference.route(logits, self.routing), self.expert_map
        options |= self._biases | {"weight_on_input": self._target.weight_on_input}
        return twin(x, *weights, self._target.activation, *routes, **options)
