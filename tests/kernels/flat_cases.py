"""Random flatmms, run on poisoned outputs beside their float64 answers."""

import contextlib
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

import ck_moe
from ck_moe import reference
from ck_moe.flat import ops
from ck_moe.flat.plans import FlatPlan
from ck_moe.plans import GemmPlan
from tests.kernels.layers import Poisoned, assert_same_bits, bits, normal
from tests.kernels.plans import ON_HOPPER

FP8 = torch.float8_e4m3fn
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": FP8, "int8": torch.int8}
FORMS = ("contiguous", "masked")
PIPELINES = ["portable", *(pytest.param(name, marks=ON_HOPPER) for name in ("hopper", "thin"))]


def plan_for(pipeline, dtype):
    panel = 128 // dtype.itemsize
    if pipeline == "hopper":
        return FlatPlan(128, GemmPlan(256, panel, 3, blocks=1, band=2, prefetch=65536, pipeline="hopper"))
    return FlatPlan(32 if pipeline == "thin" else 64, GemmPlan(128, panel, 2, prefetch=16384, pipeline=pipeline), 2)


def forced(plan):
    return mock.patch.object(ops, "choose_flat_plan", return_value=plan) if plan else contextlib.nullcontext()


def operand(*shape, dtype, device, whole):
    """With `whole`, small integers, whose products and sums are exact in any order."""
    if whole:
        return torch.randint(-2, 3, shape, device=device, dtype=torch.int8).to(torch.float16).to(dtype)
    values = normal(*shape, device=device, dtype=torch.float32)
    return (values * 40).clamp(-128, 127).to(dtype) if dtype == torch.int8 else values.to(dtype)


@dataclass
class Flat:
    """`a` is [G, rows, K]. The contiguous form sees it flattened, with an id for each row."""

    a: torch.Tensor
    w: torch.Tensor
    counts: torch.Tensor
    of_weights: dict
    of_rows: dict

    @classmethod
    def random(cls, device, dtype, counts, n=160, k=256, rows=128, scales=None, extras=False, whole=False):
        """`scales` is "blocks", "lines" (rows and columns), "tensor" or None."""
        groups, like = len(counts), {"dtype": dtype, "device": device, "whole": whole}

        def factors(*shape):
            powers = torch.randint(-1, 2, shape) if whole else 2 * torch.rand(shape) - 1
            return (2.0**powers).to(device)

        of_weights, of_rows, depth = {}, {}, -(-k // 128)
        if scales:
            shapes = {"blocks": ((-(-n // 128), depth), (depth,)), "lines": ((n,), ()), "tensor": ((), (1,))}[scales]
            of_weights["scales"], of_rows["a_scales"] = factors(groups, *shapes[0]), factors(groups, rows, *shapes[1])
        if extras:
            like_out = like | {"dtype": torch.bfloat16}
            of_weights["bias"] = 8 * operand(groups, n, **like_out)
            of_rows["multiply"], of_rows["add"] = (operand(groups, rows, n, **like_out) for _ in range(2))
        counts = torch.tensor(counts, dtype=torch.int32, device=device)
        return cls(operand(groups, rows, k, **like), operand(groups, n, k, **like), counts, of_weights, of_rows)

    @property
    def ids(self):
        return reference.masked_ids(self.counts, self.a.shape[1]).flatten().int()

    def with_dead_rows_poisoned(self):
        a = self.a.clone()
        bits(a).flatten(0, 1)[self.ids < 0] = 0x7F if a.itemsize == 1 else 0xFF
        return replace(self, a=a)

    def caller(self, form, grouping=None):
        """A function of the call's other options, whose result is [G, rows, N]."""
        weights = ck_moe.shuffle_weights(self.w, **self.of_weights)
        if form == "masked":
            return lambda **options: ck_moe.flatmm_masked(self.a, weights, self.counts, **self.of_rows, **options)
        ids = self.ids if grouping is None else grouping

        def contiguous(out=None, **options):
            flat = {name: each.flatten(0, 1) for name, each in self.of_rows.items()}
            out = None if out is None else out.flatten(0, 1)
            result = ck_moe.flatmm_contiguous(self.a.flatten(0, 1), weights, ids, **flat, out=out, **options)
            return result.unflatten(0, self.a.shape[:2])

        return contiguous

    def expected(self, ids=None):
        """The live rows."""
        ids, flat = self.ids if ids is None else ids, {name: each.flatten(0, 1) for name, each in self.of_rows.items()}
        out = reference.flatmm_contiguous(self.a.flatten(0, 1), self.w, ids, **self.of_weights, **flat)
        return out[(ids >= 0) & (ids < len(self.w))]

    def run(self, form, plan=None, ids=None, out_dtype=torch.bfloat16, **options):
        """The live rows, after seeing that nothing else was written."""
        shape = torch.Size((*self.a.shape[:2], self.w.shape[1]))
        memory = Poisoned(shape.numel() * out_dtype.itemsize, self.a.device)
        out = memory.bytes.view(out_dtype).view(shape)
        before = out.flatten(0, 1).clone()
        with forced(plan):
            self.caller(form, ids)(out=out, **options)
        memory.assert_guards_intact()
        ids = self.ids if ids is None else ids
        live = (ids >= 0) & (ids < len(self.w))
        assert_same_bits(out.flatten(0, 1)[~live], before[~live])
        return out.flatten(0, 1)[live]
