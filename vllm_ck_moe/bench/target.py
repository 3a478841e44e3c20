"""A layer as its kernels see it, with no weights: enough to compile them in any process. Imports no vLLM."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import torch

import ck_moe
from ck_moe.launch import Device, Launch, recording
from ck_moe.packed import PackedLayout
from ck_moe.plans import Plan
from ck_moe.weights import Layout, Matrices, layouts
from vllm_ck_moe.bench.codes import our_scheme
from vllm_ck_moe.bench.shapes import Job
from vllm_ck_moe.bench.workload import activation_of, routing_of

_empty = functools.partial(torch.empty, device="meta")


@dataclass(frozen=True)
class Target:
    problem: ck_moe.Problem
    activation: ck_moe.Activation
    routing: ck_moe.Routing  # its bias, if any, has no values
    expert_bias: bool = False
    weight_on_input: bool = False

    @classmethod
    def of_job(cls, job: Job, device: Device) -> Target:
        shape = job.shape
        sizes = shape.experts, shape.top_k, shape.hidden, shape.intermediate, shape.gated
        problem = ck_moe.Problem(*sizes, getattr(torch, job.dtype), shape.experts, device, our_scheme(job))
        return cls(problem, activation_of(shape), routing_of(shape, "meta"), shape.expert_bias, shape.weight_on_input)

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        problem = self.problem
        return layouts(problem.hidden, problem.intermediate, problem.gated, problem.scheme)

    def routing_on(self, device: torch.device | str) -> ck_moe.Routing:
        bias = self.routing.bias
        zeros = None if bias is None else torch.zeros(bias.shape, dtype=bias.dtype).to(device)
        return replace(self.routing, bias=zeros)

    def expert_map(self, device: torch.device | str) -> torch.Tensor | None:
        """That of the first rank. Made on the host, since arithmetic on meta tensors imports all of Dynamo."""
        ids = torch.arange(self.problem.global_experts, dtype=torch.int32)
        local = self.problem.experts
        return None if len(ids) == local else ids.masked_fill(ids >= local, -1).to(device)

    def launches(self, tokens: int, plan: Plan | None = None) -> list[Launch]:
        """Those of one call."""
        problem = self.problem
        up, down = map(self._matrices, self.layouts)
        experts = ck_moe.Experts.of(up, down, problem.hidden, problem.intermediate, self.activation, problem.scheme)
        x, logits = (_empty(tokens, width, dtype=problem.dtype) for width in (problem.hidden, problem.global_experts))
        with recording(problem.device) as recorded:
            routes = logits, self.routing, self.expert_map("meta")
            ck_moe.fused_moe(x, experts, *routes, weight_on_input=self.weight_on_input, plan=plan)
        return recorded

    def _matrices(self, layout: Layout) -> Matrices:
        count, dtype = self.problem.experts, self.problem.dtype
        bias = _empty(count, layout.halves * layout.rows, dtype=dtype) if self.expert_bias else None
        if not isinstance(layout, PackedLayout):
            return Matrices(_empty(count, *layout.shape, dtype=dtype), None, bias, None)
        scales = _empty(count, *layout.scales_shape, dtype=layout.scales_dtype)
        return Matrices(_empty(count, *layout.shape, dtype=torch.int32), scales, bias, None)
