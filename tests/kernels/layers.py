"""Random layers, run with poisoned buffers beside their float64 answers."""

from dataclasses import dataclass

import torch
from hypothesis import HealthCheck, settings

import ck_moe
from ck_moe import reference
from tests.kernels import plans

POISON = 0x7FFFFFFF  # NaN as fp32 and as a pair of 16-bit floats, and a huge index
_GUARD_WORDS = 256
# Experts and top-k
ODD_COUNTS = [(1, 1), (60, 4), (160, 8), (257, 9), (288, 8), (384, 8), (512, 22), (896, 16), (1024, 32)]


def examples(count):
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def normal(*shape, device, dtype=torch.bfloat16, std=1.0):
    """Small tensors are drawn on the CPU, so that a GPU sees the same numbers as the interpreter."""
    source = "cpu" if torch.Size(shape).numel() < 2**22 else device
    return torch.empty(shape, dtype=dtype, device=source).normal_(std=std).to(device)


def random_routes(tokens, experts, top_k, device):
    """Distinct ids in each row, and weights that sum to one."""
    ids = torch.rand(tokens, experts).argsort(dim=1)[:, :top_k].int()
    return torch.randn(tokens, top_k).softmax(dim=1).to(device), ids.contiguous().to(device)


def around_switches(problem, most):
    """The token counts, up to `most`, at and beside each change of kernels."""
    edges = ck_moe.warmup_token_counts(problem, most)
    return sorted({1} | {min(max(1, edge + step), most) for edge in edges for step in (-1, 0, 1)})


def bits(tensor):
    """For comparisons in which NaN equals itself and -0 differs from 0."""
    return tensor.contiguous().view(torch.uint8)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(bits(actual), bits(expected))


def assert_accurate(actual, expected):
    assert actual.shape == expected.shape
    bound = reference.RelativeError(1e-5, 2e-5) if actual.dtype == torch.float32 else reference.PROMISED_ERROR
    error = reference.relative_error(actual, expected)
    assert error.within(bound), error


class Poisoned:
    """Poisoned bytes between two guards."""

    def __init__(self, size, device):
        self._all = torch.full((2 * _GUARD_WORDS + size // 4 + 1,), POISON, dtype=torch.int32, device=device)
        self._start, self._end = 4 * _GUARD_WORDS, 4 * _GUARD_WORDS + size
        self.bytes = bits(self._all)[self._start : self._end]
        self._guards = self._outside()

    def _outside(self):
        return torch.cat([bits(self._all)[: self._start], bits(self._all)[self._end :]])

    def assert_guards_intact(self):
        assert torch.equal(self._outside(), self._guards), "a kernel wrote outside its buffer"


@dataclass
class Layer:
    w13: torch.Tensor
    w2: torch.Tensor
    activation: ck_moe.Activation
    w13_bias: torch.Tensor | None = None
    w2_bias: torch.Tensor | None = None

    @classmethod
    def random(
        cls, device, experts=8, hidden=128, intermediate=128, dtype=torch.bfloat16, activation="silu", bias=False
    ):
        if isinstance(activation, str):
            activation = ck_moe.Activation.named(activation)
        rows, like = intermediate * (2 if activation.gated else 1), {"device": device, "dtype": dtype}
        w13 = normal(experts, rows, hidden, std=hidden**-0.5, **like)
        w2 = normal(experts, hidden, intermediate, std=intermediate**-0.5, **like)
        biases = (normal(experts, rows, **like), normal(experts, hidden, **like)) if bias else ()
        return cls(w13, w2, activation, *biases)

    @classmethod
    def zeros(cls, device, **options):
        layer = cls.random(device, **options)
        layer.w13.zero_()
        layer.w2.zero_()
        return layer

    def input(self, tokens):
        return normal(tokens, self.w2.shape[1], device=self.w2.device, dtype=self.w2.dtype)

    def batch(self, tokens, top_k=2):
        """x, weights and ids."""
        return self.input(tokens), *random_routes(tokens, len(self.w2), top_k, self.w2.device)

    def prepare(self, **options):
        return ck_moe.prepare_experts(
            self.w13, self.w2, self.activation, w13_bias=self.w13_bias, w2_bias=self.w2_bias, **options
        )

    def expected(self, x, weights, ids, expert_map=None, **options):
        biases = {"w13_bias": self.w13_bias, "w2_bias": self.w2_bias}
        return reference.fused_experts(
            x, self.w13, self.w2, self.activation, weights, ids, expert_map, **biases, **options
        )

    def run(self, x, weights, ids, expert_map=None, **options):
        return poisoned_call(ck_moe.fused_experts, x, self.prepare(), weights, ids, expert_map, **options)

    def run_routed(self, x, logits, routing, expert_map=None, **options):
        return poisoned_call(ck_moe.fused_moe, x, self.prepare(), logits, routing, expert_map, **options)

    def check(self, x, weights, ids, expert_map=None, plan=None, **options):
        out = self.run(x, weights, ids, expert_map, plan=plan, **options)
        assert out.dtype == x.dtype
        assert_accurate(out, self.expected(x, weights, ids, expert_map, **options))
        return out


def poisoned_call(op, x, experts, scores, choice, expert_map=None, *, plan=None, **options):
    """Call `fused_experts` or `fused_moe` on poisoned buffers, and see that it writes nowhere else."""
    top_k = choice.top_k if isinstance(choice, ck_moe.Routing) else choice.shape[1]
    problem = experts.problem(top_k, None if expert_map is None else len(expert_map))
    if plan is None:
        size = ck_moe.workspace_bytes(problem, len(x))
    else:
        plan = plans.fitted(plan, problem)
        size = plans.ample_workspace_bytes(plan, len(x) * top_k, experts.hidden, experts.intermediate)
    workspace, output = Poisoned(size, x.device), Poisoned(x.nbytes, x.device)
    out = output.bytes.view(x.dtype).view(x.shape)
    inputs = [tensor for tensor in (x, scores, choice, expert_map) if isinstance(tensor, torch.Tensor)]
    before = [tensor.clone() for tensor in inputs]

    result = op(x, experts, scores, choice, expert_map, out=out, workspace=workspace.bytes, plan=plan, **options)

    assert result is out
    workspace.assert_guards_intact()
    output.assert_guards_intact()
    for tensor, original in zip(inputs, before, strict=True):
        assert_same_bits(tensor, original)
    return out
