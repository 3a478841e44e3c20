"""The experts on rows that are already grouped."""

import pytest
import torch
import torch.nn.functional as F

import ck_moe
from ck_moe import reference
from ck_moe.batched_chain import batched_scratch_bytes
from tests.kernels import plans
from tests.kernels.layers import Layer, Poisoned, assert_accurate, assert_same_bits, bits
from tests.kernels.quantized_layers import ONE_OF_EACH, QuantizedLayer, on_each_path

FP8 = torch.float8_e4m3fn
COUNTS = [0, 70, 1, 17]


def live_ids(counts, x):
    return reference.masked_ids(torch.as_tensor(counts, device=x.device), x.shape[1]).view(-1, 1)


def as_batch(x, counts):
    """The live rows, as `fused_experts` would take them."""
    ids = live_ids(counts, x)
    live = ids[:, 0] >= 0
    return x.flatten(0, 1)[live], torch.ones_like(ids[live], dtype=torch.float32), ids[live]


def run(layer, x, counts, plan=None, **options):
    """The live rows, from poisoned buffers and with NaN in the dead ones."""
    experts, dead, x = layer.prepare(), live_ids(counts, x)[:, 0] < 0, x.clone()
    bits(x).flatten(0, 1)[dead] = 0xFF
    problem, size = experts.problem(1), ck_moe.batched_workspace_bytes(experts.problem(1), x.shape[1])
    if plan is not None:
        plan = plans.fitted(plan, problem)
        size = batched_scratch_bytes(problem, x.shape[1], plan)
    workspace, output = Poisoned(size, x.device), Poisoned(2 * x.numel(), x.device)
    out = output.bytes.view(experts.dtype).view(x.shape)
    before, counts = out.flatten(0, 1).clone(), torch.tensor(counts, dtype=torch.int32, device=x.device)
    ck_moe.batched_experts(x, experts, counts, out=out, workspace=workspace.bytes, plan=plan, **options)
    workspace.assert_guards_intact()
    output.assert_guards_intact()
    assert_same_bits(out.flatten(0, 1)[dead], before[dead])
    return out.flatten(0, 1)[~dead]


def grouped_input(layer, experts=4, rows=70):
    return layer.input(experts * rows).unflatten(0, (experts, rows))


def test_16_bits(device, grouped_plan):
    layer = Layer.random(device, experts=4, hidden=192, intermediate=88, activation="swigluoai", bias=True)
    x = grouped_input(layer)
    assert_accurate(run(layer, x, COUNTS, grouped_plan, expected_rows=1), layer.expected(*as_batch(x, COUNTS)))


@on_each_path(*ONE_OF_EACH, skip="one-kernel")
def test_each_format(device, name, path):
    layer = QuantizedLayer.random(device, name, smoothed=name == "int8", bias=True)
    x = grouped_input(layer)
    layer.assert_right(run(layer, x, COUNTS, path), as_batch(x, COUNTS), path == "quantizing")


@pytest.mark.parametrize(
    ("name", "hidden", "sharing"),
    [
        ("fp8-block", 256, "columns"),
        ("fp8-cut-64", 160, "columns"),
        ("fp8-block", 256, "row"),
        ("fp8-block", 256, "all"),
    ],
)
def test_input_that_arrives_quantized_is_not_rounded_again(device, name, hidden, sharing):
    layer = QuantizedLayer.random(device, name, hidden=hidden)
    codes = grouped_input(layer).to(FP8)
    shape = {"columns": (4, 2, 70), "row": (4, 1, 70), "all": (1, 1, 1)}[sharing]
    scales = (0.5 + torch.rand(shape)).to(device).mT  # by column, as DeepEP delivers them
    x = codes.double() * (scales.repeat_interleave(128, 2)[..., :hidden] if sharing == "columns" else scales)
    out = run(layer, codes, COUNTS, "quantizing", x_scales=scales)

    assert_accurate(run(layer, codes, COUNTS, "grouped", x_scales=scales), layer.expected(*as_batch(x, COUNTS)))

    rows, _, ids = as_batch(x, COUNTS)
    blocks, panel = (layer.scheme.w13_block, layer.scheme.w2_block), layer.problem().packed_layouts[1].panel
    w13, w2 = (
        reference.dequantize(w, "fp8", b, w is layer.w13) for w, b in zip((layer.w13, layer.w2), blocks, strict=True)
    )
    inner = reference.activate(
        torch.stack([F.linear(row, w13[e]) for row, e in zip(rows, ids[:, 0], strict=True)]), layer.activation
    )
    twin, exact = (
        (w2[ids[:, 0]] @ each[..., None])[..., 0] for each in (reference.round_activations(inner, "fp8", panel), inner)
    )
    # One more rounding of the input would put it further from the twin than the twin is from the exact result.
    assert reference.relative_error(out, twin).overall < reference.relative_error(twin, exact).overall / 2


@pytest.mark.parametrize("name", [None, "fp8-block"])
def test_every_hint_fits_the_workspace_and_gives_right_results(device, name):
    layer = QuantizedLayer.random(device, name) if name else Layer.random(device, experts=4)
    x, problem = grouped_input(layer), layer.prepare().problem(1)
    batch = as_batch(x, COUNTS)
    for expected_rows in ck_moe.batched_warmup_rows(problem, 70):
        out = run(layer, x, COUNTS, expected_rows=expected_rows)
        if name:
            plan = ck_moe.batched_chain.choose_batched_plan(problem, expected_rows)
            layer.assert_right(out, batch, plan.quantize)
        else:
            assert_accurate(out, layer.expected(*batch))


def test_no_live_rows_and_no_rows(device):
    layer = Layer.random(device, experts=4)
    assert len(run(layer, grouped_input(layer, rows=8), [0] * 4)) == 0
    empty, counts = grouped_input(layer, rows=0), torch.zeros(4, dtype=torch.int32, device=device)
    assert ck_moe.batched_experts(empty, layer.prepare(), counts).shape == (4, 0, 128)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [None, "fp8-block"])
def test_a_graph_follows_its_counts_at_a_real_size(device, name):
    sizes = {"experts": 16, "hidden": 2048, "intermediate": 768}
    layer = QuantizedLayer.random(device, name, **sizes) if name else Layer.random(device, **sizes)
    x, experts, graph = grouped_input(layer, 16, 512), layer.prepare(), torch.cuda.CUDAGraph()
    counts = torch.zeros(16, dtype=torch.int32, device=device)
    ck_moe.batched_experts(x, experts, counts, expected_rows=200)
    with torch.cuda.graph(graph):
        out = ck_moe.batched_experts(x, experts, counts, expected_rows=200)
    for most in (512, 8, 130):
        counts.random_(most + 1)
        out.fill_(torch.nan)
        graph.replay()
        live, batch = out.flatten(0, 1)[live_ids(counts, x)[:, 0] >= 0], as_batch(x, counts)
        if name:
            layer.assert_right(live, batch, True)
        else:
            assert_accurate(live, layer.expected(*batch))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"x": x[0]}, "x must have shape"),
        (lambda x: {"x": x[:3]}, "x must have shape"),
        (lambda x: {"x": x.half()}, "x must be torch.bfloat16"),
        (lambda x: {"x": x.to(FP8)}, "or float8_e4m3fn with x_scales"),
        (lambda x: {"x": x.to("meta")}, "x is on meta"),
        (lambda x: {"x_scales": x.float()[..., :1]}, "x must be float8_e4m3fn"),
        (lambda x: {"x": x.to(FP8), "x_scales": x.float()[..., :3]}, "x_scales must be float32"),
        (lambda x: {"counts": x[:, 0, 0]}, "counts must be int32"),
        (lambda x: {"out": x[:, :1]}, "out must be contiguous"),
        (lambda x: {"out": x}, "out must not overlap x"),
        (lambda x: {"workspace": x[0, 0]}, "size it with batched_workspace_bytes"),
        (lambda x: {"plan": plans.ONE_KERNEL}, "plan must be a GroupedPlan"),
        (lambda x: {"out": (w := x.new_empty(2**20))[: x.numel()].view(x.shape), "workspace": w}, "overlap workspace"),
    ],
)
def test_bad_input(device, change, message):
    layer = QuantizedLayer.random(device, "fp8-block")
    x, counts = grouped_input(layer, rows=4), torch.ones(4, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=message):
        ck_moe.batched_experts(**{"x": x, "experts": layer.prepare(), "counts": counts} | change(x))


def test_fp8_input_needs_fp8_experts(device):
    layer = Layer.random(device, experts=4)
    x, ones = grouped_input(layer, rows=4).to(FP8), torch.ones(4, 1, 1, device=device)
    with pytest.raises(ValueError, match="x can be fp8 only"):
        ck_moe.batched_experts(x, layer.prepare(), ones.flatten().int(), x_scales=ones)
