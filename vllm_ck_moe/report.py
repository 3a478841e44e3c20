"""What runs where, read from built layers, so that those which never met the plugin show up too."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

import ck_moe
from ck_moe import tables
from vllm_ck_moe.decision import LEFT_TO_VLLM
from vllm_ck_moe.layers import CKRunner
from vllm_ck_moe.method import CKMethod
from vllm_ck_moe.routers import routing_of
from vllm_ck_moe.settings import wants_packing


@dataclass(frozen=True)
class LayerReport:
    experts: bool  # our expert kernels run
    routing: bool  # our routing runs
    fused: bool  # both run in one call
    refusal: str | None = None  # why the layer is left to vLLM
    shape: str | None = None  # this rank's sizes, and the number formats
    kernels: str | None = None  # the source of its tiles, or how a batched layer's tokens arrive
    table_name: str | None = None  # of the tuned table that would serve it; a batched layer reads none
    table: str | None = None  # the path of that table, if there is one
    packed: bool = False  # its weights are held in 12 bits
    packing_refusal: str | None = None  # or why not, where that was asked for

    def __str__(self) -> str:
        not_packed = f"; not in 12 bits: {self.packing_refusal}" if self.packing_refusal else ""
        return f"{self.placement}{';' if self.experts else ':'} {self.detail}{not_packed}"

    @property
    def placement(self) -> str:
        if not self.experts:
            return "left to vLLM"
        if not self.routing:
            return "ck-moe experts after vLLM's routing"
        return f"ck-moe routing and experts{', fused' if self.fused else ''}"

    @property
    def detail(self) -> str:
        return self.refusal or f"{self.shape}; {self.kernels}"


def describe_layer(runner: MoERunner) -> LayerReport:
    """`runner` is what FusedMoEFactory returns, with its weights processed after loading."""
    layer = getattr(runner, "routed_experts", runner)
    method = getattr(layer, "quant_method", None)
    not_packed = getattr(layer, "packing_refusal", LEFT_TO_VLLM if wants_packing() else None)
    if not isinstance(method, CKMethod):
        reason = getattr(layer, "refusal", None) or f"the model computes its experts in {type(layer).__name__}"
        return LayerReport(experts=False, routing=False, fused=False, refusal=reason, packing_refusal=not_packed)
    problem = method.problem()
    shape = (
        f"{problem.experts} of {problem.global_experts} experts, top-{problem.top_k}, "
        f"{problem.hidden} x {problem.intermediate}, {_number_formats(problem)}"
    )
    routing = type(runner) is CKRunner and routing_of(runner.router, method.moe.num_logical_experts) is not None
    fused = routing and runner.fused_routing() is not None
    packed = problem.scheme == ck_moe.TWELVE_BIT
    return LayerReport(True, routing, fused, None, shape, *_kernels(method, problem), packed, not_packed)


def _kernels(method: CKMethod, problem: ck_moe.Problem) -> tuple[str, str | None, str | None]:
    """In words, then the name of the layer's table and its path."""
    if method.is_batched:
        arriving = "fp8" if method.moe_quant_config.is_quantized else _name(problem.dtype)
        return f"batched by expert, dispatched in {arriving}", None, None
    path = tables.find_table(problem)
    return f"tiles: {ck_moe.plan_source(problem)}", tables.table_name(problem), str(path) if path else None


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _number_formats(problem: ck_moe.Problem) -> str:
    dtype, scheme = _name(problem.dtype), problem.scheme
    if scheme is None:
        return dtype
    if scheme == ck_moe.TWELVE_BIT:
        return f"{dtype} in 12 bits"
    scales = " and ".join(dict.fromkeys(_scale_span(*block) for block in (scheme.w13_block, scheme.w2_block)))
    zeros = " with zero points" if scheme.zero_points else ""
    inputs = f"{dtype} or {scheme.format}" if scheme.quantize_inputs else dtype
    return f"{scheme.format} weights {scales}{zeros}, {inputs} activations"


def _scale_span(rows: int | None, depth: int | None) -> str:
    if depth is None:
        return "per channel" if rows == 1 else "per tensor"
    return f"in groups of {depth}" if rows == 1 else f"in {rows} x {depth} blocks"


def describe_model(model: torch.nn.Module) -> dict[str, LayerReport]:
    """Each MoE layer by name."""
    reports: dict[str, LayerReport] = {}
    inside: set[torch.nn.Module] = set()
    for name, module in model.named_modules():
        if module not in inside and _is_moe_layer(module, model.get_submodule(name.rpartition(".")[0])):
            reports[name] = describe_layer(module)
            inside.update(module.modules())
    return reports


def _is_moe_layer(module: torch.nn.Module, parent: torch.nn.Module) -> bool:
    if isinstance(module, MoERunner | RoutedExperts):
        return True
    # Models with MoE code of their own keep vLLM's name for a stack of experts. Beside vLLM's layer, those are shared.
    is_stack = getattr(module._parameters.get("w13_weight"), "ndim", 0) == 3
    return is_stack and not isinstance(getattr(parent, "experts", None), MoERunner)


def alike(reports: dict[str, LayerReport]) -> dict[LayerReport, list[str]]:
    """The names of each group of layers that run alike."""
    groups = defaultdict(list)
    for name, report in reports.items():
        groups[report].append(name)
    return groups


def summary(reports: dict[str, LayerReport]) -> str:
    """A heading, then one line for each group of layers that run alike."""
    groups = alike(reports)
    lines = [f"ck-moe runs {sum(report.experts for report in reports.values())} of {len(reports)} MoE layers"]
    if any(report.packed or report.packing_refusal for report in groups):
        lines[0] += f", {sum(report.packed for report in reports.values())} in 12 bits"
    for report, (first, *others) in groups.items():
        lines.append(f"  {first}{f' and {len(others)} more' if others else ''}: {report}")
    return "\n".join(lines)
