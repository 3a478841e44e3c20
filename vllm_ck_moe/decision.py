"""Whether the plugin takes a layer: a pure function of plain facts, so it needs no GPU and no vLLM."""

from dataclasses import dataclass, field, replace

import ck_moe
from vllm_ck_moe.activations import ActivationSpec
from vllm_ck_moe.settings import Mode

MEASURED_ARCH = "sm90"
LEFT_TO_VLLM = "vLLM's kernels cannot read them"
# These models hand the experts' weights, or their unsummed outputs, to kernels of their own.
_OWN_KERNELS = ("Ergo", "Flint", "MuseSpark", "NemotronShortcut", "Zaya")
_TOKEN_MAJOR_LIBRARIES = (
    "deepep_high_throughput",
    "deepep_v2",
    "flashinfer_nvlink_one_sided",
    "flashinfer_nvlink_two_sided",
    "flashinfer_all2allv",  # vLLM's other name for the one above
)
_ALL_TO_ALL = ("allgather_reducescatter", "deepep_low_latency", "nixl_ep", "mooncake_ep", *_TOKEN_MAJOR_LIBRARIES)


@dataclass(frozen=True)
class LayerFacts:
    """A layer and its deployment. The defaults describe plain `vllm serve` on an H100."""

    experts: int  # on all ranks together
    top_k: int
    activation: ActivationSpec = field(default_factory=ActivationSpec)
    dtype: str = "bfloat16"
    weight_dtype: str | None = None  # where it may differ from that of the activations
    quantization: str | None = None  # vLLM's name for it, if this layer is quantized
    scheme: ck_moe.Scheme | None = None  # how the kernels would run that
    scheme_fault: str | None = None  # or why they cannot
    hidden: int = 0  # matters only with a scheme, and for packing
    intermediate: int = 0  # this rank's share; matters only for packing
    architecture: str = ""
    fused_shared_experts: int = 0
    arch: str = MEASURED_ARCH
    moe_backend: str = "auto"
    all2all_backend: str | None = None  # None when tokens do not move between ranks
    expanded_dispatch: bool = False  # DeepEP v2 sends a row for each choice, not for each token
    load_format: str = "auto"
    lora: bool = False
    batch_invariant: bool = False
    monokernel: bool = False
    decode_backend: str = "auto"
    fixed_input_format: bool = False  # the user has said how activations must be quantized
    offloaded: bool = False
    elastic: bool = False


def refusal(facts: LayerFacts, mode: Mode) -> str | None:
    """Why the layer is left to vLLM, or None if the plugin takes it."""
    if mode == "off":
        return "VLLM_CK_MOE=off"
    reason = _layer_refusal(facts) or _deployment_refusal(facts)
    return reason or (_speed_refusal(facts) if mode == "auto" else None)


def packing_refusal(facts: LayerFacts, mode: Mode) -> str | None:
    """Why the layer cannot be held in 12 bits, or None if it can."""
    if refusal(facts, mode):
        return LEFT_TO_VLLM
    if facts.scheme:
        return "the weights are quantized"
    if facts.dtype != "bfloat16":
        return f"the model is in {facts.dtype}, not bfloat16"
    if facts.hidden % 2 or facts.intermediate % 2:
        return f"the sizes {facts.hidden} and {facts.intermediate} are not both even"
    if facts.architecture.startswith("Inkling"):
        return f"{facts.architecture} writes the experts' weights itself"
    if "sharded" in facts.load_format:
        return f"--load-format {facts.load_format} copies straight into the parameters"
    return _speed_refusal(replace(facts, scheme=ck_moe.TWELVE_BIT)) if mode == "auto" else None


def _layer_refusal(facts: LayerFacts) -> str | None:
    if facts.quantization and not facts.scheme:
        detail = f": {facts.scheme_fault}" if facts.scheme_fault else ""
        return f"these quantized experts ({facts.quantization}) are not supported{detail}"
    if facts.dtype not in ("bfloat16", "float16", "float32"):
        return f"{facts.dtype} is not supported"
    if facts.weight_dtype not in (None, facts.dtype):
        return f"the weights are {facts.weight_dtype}, but the activations are {facts.dtype}"
    if facts.experts > ck_moe.MAX_EXPERTS:
        return f"{facts.experts} experts are over the limit of {ck_moe.MAX_EXPERTS}"
    if facts.top_k > ck_moe.MAX_TOP_K:
        return f"top-{facts.top_k} is over the limit of {ck_moe.MAX_TOP_K}"
    if facts.architecture.startswith(_OWN_KERNELS):
        return f"{facts.architecture} reads the experts' weights with kernels of its own"
    if facts.fused_shared_experts:
        return "shared experts fused into the routed ones are not supported"
    try:
        facts.activation.resolve()
    except ValueError as error:
        return str(error)
    return None


def _deployment_refusal(facts: LayerFacts) -> str | None:
    if facts.moe_backend != "auto":
        return f"--moe-backend {facts.moe_backend} was asked for"
    if facts.monokernel:
        return "--monokernel was asked for"
    if facts.decode_backend == "latency_specialized":
        return "decode_backend=latency_specialized was asked for"
    if facts.scheme and facts.architecture.startswith("Glm5Next") and facts.decode_backend != "stock":
        return (
            f"{facts.architecture} may decode with kernels of its own "
            """(--additional-config '{"decode_backend": "stock"}' turns them off)"""
        )
    if facts.scheme and facts.fixed_input_format:
        return "--quantization-config or VLLM_STRICT_QUANT_SCHEME fixes how the activations are quantized"
    if facts.lora:
        return "LoRA on the experts is not supported"
    if facts.batch_invariant:
        return "VLLM_BATCH_INVARIANT is set, and the order of our sums depends on the batch size"
    if facts.all2all_backend not in (None, *_ALL_TO_ALL):
        return f"--all2all-backend {facts.all2all_backend} is not supported; these are: {', '.join(_ALL_TO_ALL)}"
    if facts.expanded_dispatch:
        return "deepep_v2_do_expand is not supported"
    if facts.elastic:
        return "elastic expert parallelism is not supported"
    if facts.offloaded:
        return "weight offloading is not supported"
    if facts.load_format == "tensorizer":
        return "--load-format tensorizer skips the step that shuffles the weights"
    return None


def _speed_refusal(facts: LayerFacts) -> str | None:
    """What the kernels can compute, but were never measured to win at."""
    if facts.arch != MEASURED_ARCH:
        return f"the kernels are tuned for Hopper GPUs, not {facts.arch} (VLLM_CK_MOE=require runs them anyway)"
    if facts.dtype == "float32":
        return "the kernels are not tuned for float32 (VLLM_CK_MOE=require runs them anyway)"
    if facts.scheme and facts.hidden % 32:
        return (
            f"the {'12-bit' if facts.scheme.bits == 12 else 'quantized'} kernels are tuned for hidden sizes that are "
            f"multiples of 32, not {facts.hidden} (VLLM_CK_MOE=require runs them anyway)"
        )
    fp8_blocks = facts.scheme and facts.scheme.format == "fp8" and facts.scheme.w13_block[1]
    if fp8_blocks and facts.all2all_backend in _TOKEN_MAJOR_LIBRARIES:
        return (
            f"{facts.all2all_backend} would send 16-bit tokens to ck-moe's kernels, but can send fp8 to vLLM's "
            "(VLLM_CK_MOE=require runs them anyway)"
        )
    return None
