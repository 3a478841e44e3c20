"""What a loaded model's MoE layers do, in the words of the support table."""

from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_ck_moe.report import describe_layer
from vllm_ck_moe.routers import routing_of


def of_model(model):
    """What we run of each layer that we took, and its features."""
    runners = [module for module in model.modules() if isinstance(module, MoERunner)]
    reports = {runner: describe_layer(runner) for runner in runners}
    return [(_placement(report), _features(runner)) for runner, report in reports.items() if report.experts]


def _placement(report):
    if not report.routing:
        return "Experts"
    return "Routing and experts, fused" if report.fused else "Routing and experts"


def _features(runner):
    layer, routing = runner.routed_experts, routing_of(runner.router, runner.moe_config.num_experts)
    experts = layer.quant_method.weights.experts()
    present = {"the model's own router": routing is None}
    if routing:
        present |= {
            routing.scoring: True,
            "renormalised": routing.renormalize,
            "selection bias": routing.bias is not None,
            "groups": routing.top_groups < routing.num_groups,
            "routed scale": routing.scale * runner.routed_scaling_factor != 1,
        }
    present |= {
        "weight on the input": layer.apply_router_weight_on_input,
        f"`{layer.activation.value}`": True,
        "expert biases": experts.w13_bias is not None and experts.w2_bias is not None,
        "latent experts": runner.routed_input_transform is not None,
        "shared expert": runner._shared_experts is not None,
    }
    return ", ".join(feature for feature, is_present in present.items() if is_present)
