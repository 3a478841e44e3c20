"""Stands in for a GPU as far as Triton's compiler: `python -m tests.kernels.offline ARCH TASK` prints JSON.

It needs a process of its own, since the tests' process has defined the kernels for the interpreter.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import ck_moe
from ck_moe.gate import gate_logits
from ck_moe.launch import Device, recording
from ck_moe.weights import Matrices, layouts
from tests.kernels import plans
from tests.kernels.layers import around_switches
from tests.kernels.quantized_layers import SCHEMES

H100 = Device("sm90", 132, 232_448)
TARGETS = {
    "sm90": (GPUTarget("cuda", 90, 32), H100),
    "sm80": (GPUTarget("cuda", 80, 32), Device("sm80", 108, 166_912)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Device("gfx942", 304, 65_536)),
}
MOST_TOKENS = 16384


class CompileOnlyDriver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def compile_all(launches):
    return [(each.kernel, each.compile()) for each in launches]


class MetaLayer:
    """A layer with no memory behind it. `loaded` turns on every option at once."""

    def __init__(self, device, experts, top_k, hidden, intermediate, loaded=False, scheme=None, smoothed=False):
        self.device, self.loaded = device, loaded
        activation = ck_moe.Activation.named("swigluoai" if loaded else "silu")
        up, down = (
            Matrices(
                meta(experts, *layout.shape, dtype=torch.int32 if scheme else torch.bfloat16),
                meta(experts, *layout.scales_shape, dtype=layout.scales_dtype) if scheme else None,
                meta(experts, layout.halves * layout.rows) if loaded else None,
                meta(experts, layout.depth, dtype=torch.float32) if smoothed else None,
            )
            for layout in layouts(hidden, intermediate, True, scheme)
        )
        self.experts = ck_moe.Experts.of(up, down, hidden, intermediate, activation, scheme)
        self.width = 2 * experts if loaded else experts
        grouped = ck_moe.Routing(top_k, "sigmoid", True, meta(self.width, dtype=torch.float32), 8, 4, 2.5)
        self.routing = grouped if loaded else ck_moe.Routing(top_k)
        with recording(device):
            self.problem = self.experts.problem(top_k, self.width)

    def launches(self, tokens, **options):
        if self.loaded:
            options.update(expert_map=meta(self.width, dtype=torch.int32), padding=meta(tokens, dtype=torch.bool))
        with recording(self.device) as launches:
            x, logits = meta(tokens, self.experts.hidden, dtype=self.experts.dtype), meta(tokens, self.width)
            ck_moe.fused_moe(x, self.experts, logits, self.routing, **options)
        return launches

    def kernels(self, tokens, plan=None):
        """What Triton makes of each launch of one call."""
        return compile_all(self.launches(tokens, plan=plan))


def quantized_calls(device):
    """Each format on Hopper's forced plans with every option, and elsewhere on the plans that the library picks."""
    for name in ("fp8-block", "int8", "int4-64-zeros-fp16", "mxfp4", "bf12"):
        scheme = SCHEMES[name]
        if device.is_hopper:
            yield MetaLayer(device, 32, 4, 704, 360 if name == "bf12" else 384, True, scheme), 1, plans.VECTOR
        for path in plans.paths(scheme):
            smoothed = scheme.format == "int8" and path == "quantizing"
            layer = MetaLayer(device, 32, 4, 704, 360 if name == "bf12" else 384, device.is_hopper, scheme, smoothed)
            if device.is_hopper or smoothed:
                yield layer, plans.ONE_KERNEL_TOKENS, plans.fitted(path, layer.problem)
            elif path != "quantizing":
                yield layer, 1 if path == "one-kernel" else MOST_TOKENS, None


def masked_and_contiguous_calls(device):
    """Each flatmm kernel with every option, and the batched layer."""
    eight_bits = torch.int8 if device.predates_fp8 else torch.float8_e4m3fn
    counts, ids = meta(8, dtype=torch.int32), meta(8192, dtype=torch.int32)
    for dtype, expected_rows in ((eight_bits, 4), (torch.float16, 40), (eight_bits, 1024)):
        weights = ck_moe.shuffle_weights(meta(8, 2880, 704, dtype=dtype), meta(8, 2880), meta(8, 2880))
        a_scales = meta(8192, 6 if dtype.itemsize == 1 else 1)
        options = {"a_scales": a_scales, "multiply": meta(8192, 2880), "add": meta(8192, 2880)}
        ck_moe.flatmm_contiguous(meta(8192, 704, dtype=dtype), weights, ids, expected_rows=expected_rows, **options)
    ck_moe.flatmm_masked(meta(8, 128, 704, dtype=eight_bits), weights, counts)
    for depth in (9, 16):
        ck_moe.flatmm_masked(meta(8, 4, depth), ck_moe.shuffle_weights(meta(8, 50, depth)), counts)
    if device.is_hopper:
        experts = MetaLayer(device, 8, 1, 2048, 768, scheme=SCHEMES["fp8-block"]).experts
        x, scales = meta(8, 256, 2048, dtype=eight_bits), meta(8, 256, 16, dtype=torch.float32)
        for expected_rows in (1, 256):
            ck_moe.batched_experts(x, experts, counts, x_scales=scales, expected_rows=expected_rows)
    else:
        ck_moe.batched_experts(meta(8, 256, 704), MetaLayer(device, 8, 1, 704, 384).experts, counts)


def compile_kernels(device):
    """The most shared memory that each kernel takes, over the library's own plans and the tests' forced ones."""
    layer = MetaLayer(device, 32, 4, 2880, 688, loaded=True)
    last_of_each = {ck_moe.choose_plan(layer.problem, tokens): tokens for tokens in range(1, MOST_TOKENS + 1)}
    calls = [(tokens, None) for tokens in last_of_each.values()] + [(1, plans.ONE_KERNEL), (MOST_TOKENS, plans.GROUPED)]
    if device.is_hopper:
        calls += [(1, plans.VECTOR), (1, plans.HOPPER_ONE_KERNEL), (MOST_TOKENS, plans.HOPPER_GROUPED)]
    with recording(device) as launches:
        masked_and_contiguous_calls(device)
        gate_logits(meta(16, 2880), meta(160, 2880), meta(160))
    for each, tokens, plan in [*((layer, *call) for call in calls), *quantized_calls(device)]:
        launches += each.launches(tokens, plan=plan)
    shared = {}
    for source, compiled in compile_all(launches):
        assert compiled.asm["cubin" if "cubin" in compiled.asm else "hsaco"]
        name = f"{source.__module__}.{source.__name__}"
        shared[name] = max(shared.get(name, 0), compiled.metadata.shared)
    return shared


def missed_by_warm_up(device):
    """Token counts that ask for a kernel which the warm-up did not. Triton's hook skips the compiling itself."""
    asked = set()
    triton.knobs.runtime.jit_cache_hook = lambda **event: asked.add((event["fn"].name, event["key"])) or True
    missed = []
    for sizes in (
        (128, 8, 2048, 768),
        (512, 10, 2048, 128),
        (8, 2, 4096, 7168),
        (24, 1, 2880, 176, True),
        (128, 8, 2048, 768, False, SCHEMES["fp8-block"]),
        (256, 8, 7168, 256, False, SCHEMES["int4"]),
        (32, 4, 2880, 2880, True, SCHEMES["mxfp4"]),
        (24, 2, 1024, 176, False, SCHEMES["int8"], True),
        (128, 8, 2048, 768, False, SCHEMES["bf12"]),
    ):
        layer = MetaLayer(device, *sizes)
        for most in (100, MOST_TOKENS):
            asked.clear()
            for tokens in ck_moe.warmup_token_counts(layer.problem, most):
                layer.kernels(tokens)
            assert asked
            for tokens in sorted({*range(1, 70), *range(70, most, 97), *around_switches(layer.problem, most)}):
                known = len(asked)
                layer.kernels(tokens)
                if len(asked) > known:
                    missed.append([*sizes[:4], most, tokens])
    return missed


if __name__ == "__main__":
    target, device = TARGETS[sys.argv[1]]
    triton.runtime.driver.set_active(CompileOnlyDriver(target))
    print(json.dumps({"compile": compile_kernels, "warm-up": missed_by_warm_up}[sys.argv[2]](device)))
