"""Single quantized layers: inputs on which other kernels have failed, and what is handed back."""

from dataclasses import replace

import pytest
import torch
from vllm.config.quantization import QuantizationConfigArgs
from vllm.model_executor.layers.fused_moe.oracle.base import MoEKernelOracle
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Config
from vllm.model_executor.layers.quantization.online import requantization
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic

import ck_moe
from ck_moe import reference
from tests.plugin.bare_layer import DEVICE, as_rank, assert_as_promised, build, call, inputs, process, quant_config
from tests.plugin.quantizers import Awq, Compressed, Fp8, Gptq, Mxfp4, compressed_int, compressed_mxfp4, compressed_w8a8
from vllm_ck_moe.decision import LayerFacts, refusal
from vllm_ck_moe.method import CKMethod
from vllm_ck_moe.report import describe_layer

pytestmark = pytest.mark.usefixtures("config")

SIZES = {"hidden": 128, "intermediate": 128}
PARTS = ("gate_proj", "up_proj", "down_proj")


def _one_expert(settings, tensors, **sizes):
    """`tensors` holds the checkpoint's tensors of gate, up and down."""
    runner = build(experts=1, top_k=1, quant_config=settings, **SIZES | sizes)
    named = [(f"0.{part}.{key}", each[key]) for part, each in zip(PARTS, tensors, strict=True) for key in each]
    assert list(runner.routed_experts.load_weights(named))
    process(runner)
    return runner


def _expected(x, gate, up, down):
    routes = torch.ones(len(x), 1, device=DEVICE), torch.zeros(len(x), 1, dtype=torch.int32, device=DEVICE)
    w13, w2 = torch.cat([gate, up])[None].to(DEVICE), down[None].to(DEVICE)
    return reference.fused_experts(x, w13, w2, ck_moe.Activation(), *routes)


def test_gate_and_up_keep_their_own_scales():
    corner = torch.zeros(128, 128)
    corner[0, 0] = 1
    tensors = [{"weight": corner.to(torch.float8_e4m3fn), "weight_scale": torch.tensor(scale)} for scale in (1.0, 4, 1)]
    runner = _one_expert(quant_config(Fp8(None).config), tensors)
    output = call(runner, corner[:1].to(DEVICE, torch.bfloat16), torch.zeros(1, 1, device=DEVICE))
    assert output[0, 0].item() == pytest.approx(2.924, rel=2**-8)


@pytest.mark.parametrize(("whole", "ranks"), [(384, 2), (640, 4)])
def test_each_rank_scales_its_part_of_a_cut_block(monkeypatch, whole, ranks):
    scales, ones = 2.0 ** torch.arange(whole // 128), torch.ones(whole, 128).to(torch.float8_e4m3fn)
    up = {"weight": ones, "weight_scale_inv": scales[:, None]}
    tensors = [up, up, {"weight": ones.T, "weight_scale_inv": scales[None]}]
    x, logits = torch.full((1, 128), 1 / 128, device=DEVICE, dtype=torch.bfloat16), torch.zeros(1, 1, device=DEVICE)
    exact, outputs = scales.repeat_interleave(128)[:, None].expand(-1, 128), []
    for rank, rows in enumerate(exact.chunk(ranks)):
        as_rank(monkeypatch, tp_size=ranks, tp_rank=rank)
        runner = _one_expert(quant_config(Fp8().config), tensors, intermediate=whole)
        outputs.append(call(runner, x, logits).double())
        assert_as_promised(outputs[-1], _expected(x, rows, rows, rows.T))
    assert_as_promised(sum(outputs), _expected(x, exact, exact, exact.T))


def test_gptq_zero_points_are_stored_less_one():
    """No whole model can have these: vLLM's linear layers take symmetric GPTQ only."""
    torch.manual_seed(0)
    quantizer = Gptq(32, symmetric=False)
    tensors, exact = zip(*(quantizer(torch.randn(128, 128) / 11) for _ in PARTS), strict=True)
    tensors = [{key: each[key] for key in ("qweight", "qzeros", "scales")} for each in tensors]
    runner, (x, logits) = _one_expert(MoeWNA16Config.from_config(quantizer.config), tensors), inputs(2, 128, 1)
    assert "with zero points" in describe_layer(runner).detail
    assert_as_promised(call(runner, x, logits), _expected(x, *exact))


def test_autorounds_mxfp4():
    torch.manual_seed(0)
    tensors, exact = zip(*(compressed_mxfp4()(torch.randn(128, 128) / 11) for _ in PARTS), strict=True)
    settings = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True, "data_type": "mx_fp"}
    settings |= {"packing_format": "auto_round:llm_compressor", "act_bits": 16}
    runner, (x, logits) = _one_expert(INCConfig.from_config(settings), tensors), inputs(2, 128, 1)
    assert type(runner.routed_experts.quant_method).__name__ == "INCMxfp4MoEMethod"
    assert_as_promised(call(runner, x, logits), _expected(x, *exact))


def test_deepseek_v4s_mxfp4_on_a_hopper(monkeypatch):
    from vllm.models.deepseek_v41.nvidia.quantization import MarlinMxfp4MoEMethod

    torch.manual_seed(0)
    tensors, exact = zip(*(Mxfp4()(torch.randn(128, 128) / 11) for _ in PARTS), strict=True)
    settings = quant_config(Mxfp4().config)
    monkeypatch.setattr(
        settings, "get_quant_method", lambda layer, prefix: MarlinMxfp4MoEMethod(layer.moe_config, kMxfp8Dynamic)
    )
    runner, (x, logits) = _one_expert(settings, tensors), inputs(2, 128, 1)
    assert isinstance(runner.routed_experts.quant_method, MarlinMxfp4MoEMethod)
    assert_as_promised(call(runner, x, logits), _expected(x, *exact))


@pytest.fixture
def selections(monkeypatch):
    """Stock needs no kernels to be built. Records, for each method built, whether it would have picked a back end."""
    asked = []

    def placeholder(oracle):
        asked.append(not requantization.is_requantization_source())
        with requantization.skip_checkpoint_backend_selection():
            return original(oracle)

    original = MoEKernelOracle.maybe_skip_for_requantization_source.__func__
    monkeypatch.setattr(MoEKernelOracle, "maybe_skip_for_requantization_source", classmethod(placeholder))
    return asked


def _online(**arguments):
    return OnlineQuantizationConfig(QuantizationConfigArgs(**arguments))


def _requantized():
    settings = quant_config(Fp8().config)
    settings.online_quantization_config = _online(moe="fp8_per_channel")
    return settings


def _reordered():
    """compressed-tensors refuses to parse this now, but its older releases do."""
    settings = quant_config(compressed_int(128).config)
    settings.target_scheme_map["Linear"]["weights"].actorder = "group"
    return settings


def _without_activation_quantization():
    settings = quant_config(Fp8().config)
    settings.online_quantization_config = _online(moe={"activation": None})
    return settings


_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_ASYMMETRIC_GPTQ = Gptq(128, symmetric=False).config
HANDED_BACK = {
    "no kernels for the weights of CompressedTensorsW4A4Nvfp4MoEMethod": lambda: quant_config(
        Compressed("nvfp4-pack-quantized", _NVFP4).config
    ),
    "no kernels for the weights of Int8OnlineMoEMethod": lambda: _online(moe="int8_per_channel_weight_only"),
    "activation reordering": _reordered,
    "8-bit integer weights with 16-bit activations": lambda: quant_config(compressed_int(128, bits=8).config),
    "groups must be 32, 64 or 128 wide, not 16": lambda: quant_config(compressed_int(16).config),
    "groups must be 32, 64 or 128 wide, not a whole row": lambda: quant_config(Gptq(-1, symmetric=True).config),
    "zero points of a gptq_v2 checkpoint": lambda: MoeWNA16Config.from_config(
        _ASYMMETRIC_GPTQ | {"checkpoint_format": "gptq_v2"}
    ),
    "requantized as it loads": _requantized,
    "fixes how the activations are quantized": _without_activation_quantization,
}


def _assert_handed_back(reason, make_settings, selections, **options):
    runner = build("auto", quant_config=make_settings(), **SIZES | options)
    assert selections[-1], "the method was built for our kernels"
    stock = build("off", quant_config=make_settings(), **SIZES | options)
    assert not isinstance(runner.routed_experts.quant_method, CKMethod)
    assert type(runner.routed_experts.quant_method) is type(stock.routed_experts.quant_method)
    assert [param.shape for param in runner.parameters()] == [param.shape for param in stock.parameters()]
    assert reason in describe_layer(runner).detail
    with pytest.raises(RuntimeError, match=f"VLLM_CK_MOE=require, but .*{reason}"):
        build("require", quant_config=make_settings(), **SIZES | options)


@pytest.mark.parametrize("reason", HANDED_BACK)
def test_an_unsupported_scheme_is_handed_back(selections, reason):
    _assert_handed_back(reason, HANDED_BACK[reason], selections)


@pytest.mark.parametrize(
    ("reason", "quantizer", "options"),
    [
        ("mxfp4 needs dtype torch.bfloat16", Mxfp4(), {"params_dtype": torch.float16}),
        ("drops the experts' biases", Awq(128, symmetric=False), {"has_bias": True}),
        ("interleaved gate and up rows need a scale for each row", Fp8(), {"activation": "swigluoai"}),
        ("the hidden size 80 is no multiple of the 32", Mxfp4(), {"hidden": 80}),
    ],
)
def test_a_layer_that_its_format_does_not_fit_is_handed_back(selections, reason, quantizer, options):
    _assert_handed_back(reason, lambda: quant_config(quantizer.config), selections, **options)


def test_a_supported_format_that_is_handed_back_keeps_stocks_own_grid(selections, monkeypatch):
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    as_rank(monkeypatch, tp_size=2)
    _assert_handed_back("VLLM_STRICT_QUANT_SCHEME", lambda: quant_config(Fp8().config), selections, intermediate=384)


def test_zero_points_that_vllm_would_put_in_the_wrong_expert_are_handed_back(selections, monkeypatch):
    as_rank(monkeypatch, use_ep=True, ep_size=2, ep_rank=1)
    _assert_handed_back("tensor parallelism only", lambda: MoeWNA16Config.from_config(_ASYMMETRIC_GPTQ), selections)


def test_online_quantization_for_direct_reloads_is_handed_back(selections, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    _assert_handed_back("VLLM_RELOAD_MODE=direct", lambda: _online(moe="fp8_per_tensor"), selections)


def test_a_method_that_needs_its_back_end_to_be_built_is_not_taken():
    with pytest.raises(RuntimeError, match="with no back end raised AssertionError"):
        build(quant_config=quant_config(compressed_int(None).config), **SIZES)


@pytest.mark.parametrize(
    ("quantizer", "sizes"),
    [(Fp8(), "1, 2, 4, 5, 10"), (compressed_w8a8("float", "block"), "1, 2, 4, 5, 10"), (compressed_int(128), "1, 5")],
    ids=["fp8", "compressed-fp8", "int4"],
)
def test_a_cut_that_cannot_be_exact_names_what_works(selections, monkeypatch, quantizer, sizes):
    as_rank(monkeypatch, tp_size=8)
    advice = f"gets 80 of the intermediate size 640.*--enable-expert-parallel.*tensor-parallel sizes: {sizes}$"
    for mode, error in (("require", RuntimeError), ("auto", ValueError)):  # stock cannot load it either
        with pytest.raises(error, match=advice):
            build(mode, quant_config=quant_config(quantizer.config), hidden=128, intermediate=640)


def test_the_decision_from_plain_facts():
    scheme = ck_moe.Scheme("fp8", (128, 128), (128, 128))
    facts = LayerFacts(experts=128, top_k=8, quantization="fp8", scheme=scheme, hidden=2880)
    assert refusal(facts, "auto") is None
    odd = replace(facts, hidden=80)
    assert "multiples of 32, not 80" in refusal(odd, "auto")
    assert refusal(odd, "require") is None
    glm = replace(facts, architecture="Glm5NextForCausalLM")
    assert "may decode with kernels of its own" in refusal(glm, "require")
    assert refusal(replace(glm, decode_backend="stock"), "auto") is None
    assert "latency_specialized" in refusal(replace(facts, decode_backend="latency_specialized"), "require")
