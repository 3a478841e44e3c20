"""Quantized layers: random ones, ones with chosen values, and what each must compute."""

import functools
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import strategies as st

import ck_moe
from ck_moe import Quantized, Scheme, reference, twelve_bit
from ck_moe.launch import describe
from tests.kernels import plans
from tests.kernels.layers import Layer, assert_accurate, normal, random_routes


def scheme(format, block, w2_block=None, **options):
    return Scheme(format, block, w2_block or block, quantize_inputs=format in ("fp8", "int8"), **options)


SCHEMES = {
    "fp8-block": scheme("fp8", (128, 128)),
    "fp8-cut-64": scheme("fp8", (64, 128), (128, 64)),
    "fp8-cut-32-fp16": scheme("fp8", (32, 128), (128, 32), dtype=torch.float16),
    "fp8-channel": scheme("fp8", (1, None)),
    "fp8-tensor-fp16": scheme("fp8", (None, None), dtype=torch.float16),
    "int8": scheme("int8", (1, None)),
    "int8-group-fp16": scheme("int8", (1, 64), dtype=torch.float16),
    "int4": scheme("int4", (1, 128)),
    "int4-32-zeros": scheme("int4", (1, 32), zero_points=True),
    "int4-64-zeros-fp16": scheme("int4", (1, 64), dtype=torch.float16, zero_points=True),
    "int4-32-fp16": scheme("int4", (1, 32), dtype=torch.float16),
    "mxfp4": scheme("mxfp4", (1, 32)),
    "bf12": ck_moe.TWELVE_BIT,
}
ONE_OF_EACH = ("fp8-block", "int8", "int4", "mxfp4", "bf12")
EIGHT_BIT_BLOCKS = st.tuples(st.sampled_from([1, 8, 24, 128, None]), st.sampled_from([32, 64, 128, None]))
ANY_SCHEME = st.sampled_from(list(SCHEMES.values())) | st.builds(
    scheme, st.sampled_from(["fp8", "int8"]), EIGHT_BIT_BLOCKS, EIGHT_BIT_BLOCKS
)

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_CODE_SPREAD = {"fp8": 100.0, "int8": 40.0, "int4": 3.0, "mxfp4": 2.5, "bf12": 100.0}
_BF12_SHIFT = 122  # under which the codes reach 2,040
_PRIMES = torch.tensor([131, 149, 163, 181, 197, 211, 229, 251])


def on_each_path(*names, skip=None):
    cases = [(name, path) for name in names for path in plans.paths(SCHEMES[name]) if path != skip]
    return pytest.mark.parametrize(("name", "path"), cases)


def to_expert(ids, x, top_k=2):
    """Weights and ids that send each row of x to one expert. The other slots are empty; top-2 is compiled already."""
    slots = torch.full((len(x), top_k), -1, dtype=torch.int32, device=x.device)
    slots[:, 0] = torch.as_tensor(ids)
    return torch.ones(slots.shape, device=x.device), slots


def pack_nibbles(codes):
    codes = codes.to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def encode(numbers, format):
    """The nearest values that the format has. For int4, the numbers count from a zero point of 8."""
    if format == "fp8":
        return numbers.float().clamp(-448, 448).to(torch.float8_e4m3fn)
    if format == "int8":
        return numbers.round().clamp(-128, 127).to(torch.int8)
    if format == "int4":
        return pack_nibbles(numbers.round().clamp(-8, 7) + 8)
    if format == "bf12":
        shifts = numbers.new_full((*numbers.shape[:-1], 1), _BF12_SHIFT, dtype=torch.uint8)
        return twelve_bit.interleave(twelve_bit.split(numbers.bfloat16().clamp(-2040, 2040), shifts))
    boundaries = ((_E2M1[1:] + _E2M1[:-1]) / 2).to(numbers.device)
    return pack_nibbles(torch.bucketize(numbers.float().abs(), boundaries, out_int32=True) + 8 * (numbers < 0))


def stack(values, scheme, block, halves, scales, zeros=None):
    """`scales` and `zeros` make a tensor of a given shape. Without `zeros`, every zero point is 8."""
    experts, rows, depth = len(values), values.shape[1] // halves, values.shape[2] * 8 // scheme.bits
    shape = torch.Size((experts, halves * -(-rows // (block[0] or rows)), -(-depth // (block[1] or depth))))
    factors = torch.as_tensor(scales(shape), dtype=torch.float64).expand(shape)
    if bias := {"mxfp4": 127, "bf12": _BF12_SHIFT}.get(scheme.format):
        factors = (factors.log2().round() + bias).to(torch.uint8)
    else:
        factors = factors.to(scheme.dtype if scheme.format == "int4" else torch.float32)
    points = None
    if scheme.zero_points:
        points = (zeros(shape) if zeros else torch.full(shape, 8)).to(values.device, torch.uint8).contiguous()
    return Quantized(values, factors.contiguous().to(values.device), points)


def zeros_near_8(shape):
    return torch.randint(7, 10, shape)


@dataclass
class QuantizedLayer(Layer):
    scheme: Scheme | None = None

    @classmethod
    def build(
        cls, scheme, numbers, scales, device, experts=4, hidden=256, intermediate=256, activation="silu", bias=False
    ):
        """`numbers` turns normal ones into the weights' values, and `scales` takes the matrix's depth and a shape."""
        activation = ck_moe.Activation.named(activation)
        halves, like = 1 + activation.gated, {"device": device, "dtype": scheme.dtype}
        stacks, biases = [], []
        for block, parts, rows, depth in (
            (scheme.w13_block, halves, intermediate, hidden),
            (scheme.w2_block, 1, hidden, intermediate),
        ):
            # Eight experts at a time, since several processes hold real layers on one GPU.
            drawn = (normal(len(ids), parts * rows, depth, device=device) for ids in torch.arange(experts).split(8))
            values = torch.cat([encode(numbers(chunk), scheme.format) for chunk in drawn])
            stacks.append(stack(values, scheme, block, parts, functools.partial(scales, depth), zeros_near_8))
            biases.append(normal(experts, parts * rows, **like) if bias else None)
        return cls(*stacks, activation, *biases, scheme)

    @classmethod
    def random(cls, device, scheme, smoothed=False, **sizes):
        """Scales differ by up to four times, so that one in the wrong place shows."""
        scheme = SCHEMES.get(scheme, scheme)
        spread = _CODE_SPREAD[scheme.format]

        def scales(depth, shape):
            return 4 ** (torch.rand(shape) - 0.5) / spread / depth**0.5

        layer = cls.build(scheme, lambda numbers: numbers * spread, scales, device, **sizes)
        if smoothed:
            for name, depth in (("w13", layer.hidden), ("w2", layer.intermediate)):
                factors = 4 ** (torch.rand(layer.count, depth) - 0.5)
                setattr(layer, name, getattr(layer, name)._replace(smoothing=factors.to(device)))
        return layer

    @classmethod
    def of(cls, scheme, w13, w2, activation="silu", w13_scales=1.0, w2_scales=1.0):
        """From numbers that the format holds exactly, and scales that broadcast."""
        scheme, activation = SCHEMES.get(scheme, scheme), ck_moe.Activation.named(activation)
        up = stack(encode(w13, scheme.format), scheme, scheme.w13_block, 1 + activation.gated, lambda _: w13_scales)
        down = stack(encode(w2, scheme.format), scheme, scheme.w2_block, 1, lambda _: w2_scales)
        return cls(up, down, activation, scheme=scheme)

    count = property(lambda self: len(self.w2.values))
    hidden = property(lambda self: self.w2.values.shape[1])
    intermediate = property(lambda self: self.w2.values.shape[2] * 8 // self.scheme.bits)
    device = property(lambda self: self.w2.values.device)

    def input(self, tokens):
        """No value lies midway between two codes: each 32 columns peak at a prime that divides none of the others."""
        x = (torch.randn(tokens, self.hidden).bfloat16().view(torch.int16) & ~1).view(torch.bfloat16)
        x[:, ::32] = _PRIMES[torch.randint(len(_PRIMES), x[:, ::32].shape)] / 32
        return (x / 2 ** torch.randint(2, (tokens, 1))).to(self.device, self.scheme.dtype)

    def batch(self, tokens, top_k=2):
        return self.input(tokens), *random_routes(tokens, self.count, top_k, self.device)

    def prepare(self, **options):
        return super().prepare(scheme=self.scheme, **options)

    def problem(self, top_k=2, global_experts=None):
        sizes = self.count, top_k, self.hidden, self.intermediate, self.activation.gated
        rest = global_experts or self.count, describe(self.device), self.scheme, self.w13.smoothing is not None
        return ck_moe.Problem(*sizes, self.scheme.dtype, *rest)

    def with_parts(self, change):
        """The layer with `change` applied to each tensor of its weights."""
        w13, w2 = (Quantized(*(None if part is None else change(part) for part in q)) for q in (self.w13, self.w2))
        return replace(self, w13=w13, w2=w2)

    def expected(self, x, weights, ids, expert_map=None, **options):
        options |= {"w13_bias": self.w13_bias, "w2_bias": self.w2_bias}
        return reference.quantized_experts(
            x, self.w13, self.w2, self.scheme, self.activation, weights, ids, expert_map, **options
        )

    def check(self, *batch, plan, **options):
        """`batch` is x, weights, ids and perhaps an expert map."""
        out = self.run(*batch, plan=plan, **options)
        problem = self.problem(batch[2].shape[1], *map(len, batch[3:]))
        plan = plans.fitted(plan, problem) if plan else ck_moe.choose_plan(problem, len(out))
        self.assert_right(out, batch, plans.quantizes(plan), **options)
        return out

    def assert_right(self, out, batch, quantized, **options):
        exact = self.expected(*batch, **options)
        assert out.dtype == self.scheme.dtype
        if not quantized:
            assert_accurate(out, exact)
            return
        layouts = self.scheme.layouts(self.hidden, self.intermediate, self.activation.gated)
        twin = self.expected(*batch, input_groups=tuple(layout.panel for layout in layouts), **options)
        error = reference.relative_error(out, twin)
        bound = reference.PROMISED_ERROR
        if out.is_cuda:
            # Tensor cores sum fp8 products in about 14 bits, which moves some of the second GEMM's inputs to the next
            # code. Codes rounded in any other way would be 1.4 times the noise away.
            noise = reference.relative_error(twin, exact)
            overall = noise.overall / 2 if len(out) >= 8 else noise.worst_row  # Few rows do not average out.
            bound = reference.RelativeError(max(bound.overall, overall), max(bound.worst_row, noise.worst_row))
        assert error.within(bound), (error, bound)

    def error_asked_for(self, *batch):
        """That of the checkpoint's own recipe: a scale for each token, and for each block of the weights' depth."""
        groups = self.scheme.w13_block[1], self.scheme.w2_block[1]
        out = self.expected(*batch, input_groups=groups).to(self.scheme.dtype)
        return reference.relative_error(out, self.expected(*batch))
