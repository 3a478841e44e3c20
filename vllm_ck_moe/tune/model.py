"""The layers of a model, as the plugin would build them. Then a table gets the very name that the server looks for."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

import ck_moe
from ck_moe.tables import table_name
from vllm_ck_moe.bench.target import Target
from vllm_ck_moe.check.run import configured


def model_targets(model: str, tp: int | None, arguments: Sequence[str]) -> list[Target]:
    """One for each table that the model reads. Raises ValueError if there is none. The process loses the GPU."""
    logging.disable()
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(sys.stderr), configured(model, tp, None, arguments) as (config, gpu):
        from vllm_ck_moe import report
        from vllm_ck_moe.check.build import built_model

        with built_model(config, gpu) as built:
            targets = {table_name(target.problem): target for target in _targets(built)}
            reasons = dict.fromkeys(each.refusal or each.kernels for each in report.describe_model(built).values())
    if not targets:
        why = "; ".join(filter(None, reasons)) or "it has no MoE layers"
        raise ValueError(f"{model}: no layer would read a table: {why}")
    return list(targets.values())


def _targets(model: torch.nn.Module) -> Iterator[Target]:
    from vllm_ck_moe.method import CKMethod
    from vllm_ck_moe.routers import routing_of

    for runner in model.modules():
        layer = getattr(runner, "routed_experts", None)
        method = getattr(layer, "quant_method", None)
        if layer is None or not isinstance(method, CKMethod) or method.is_batched:
            continue
        problem, experts = method.problem(), method.weights.experts()
        # Where vLLM routes, the plainest routing stands in.
        routing = routing_of(runner.router, problem.global_experts) or ck_moe.Routing(problem.top_k)
        if routing.bias is not None:
            routing = replace(
                routing, bias=torch.empty(problem.global_experts, dtype=routing.bias.dtype, device="meta")
            )
        biased = experts.w13_bias is not None or experts.w2_bias is not None
        yield Target(problem, experts.activation, routing, biased, layer.apply_router_weight_on_input)
