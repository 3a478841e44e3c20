"""vLLM's CUDA routers, as we translate them, against vLLM's own torch code for the same arguments."""

import pytest
import torch
from vllm.model_executor.layers.fused_moe.router import cpu_router
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router

from tests.plugin.bare_layer import DEVICE, inputs, router_options
from tests.plugin.cases import ROUTERS
from vllm_ck_moe.routers import routing_of, take_over_top_k

pytestmark = pytest.mark.usefixtures("config")

EXPERTS, TOP_K = 16, 3


def _by_expert(weights, ids):
    return torch.zeros(len(ids), EXPERTS, device=DEVICE).scatter(1, ids.long(), weights.float())


def _torch_routing(logits, options):
    bias, scale = options.get("e_score_correction_bias"), options.get("routed_scaling_factor", 1.0)
    scoring = options.get("scoring_func", "softmax")
    if scoring == "sqrtsoftplus":  # vLLM has only compiled code for this one
        scores = torch.nn.functional.softplus(logits).sqrt()
        ids = (scores + bias).topk(TOP_K).indices
        return scale * torch.nn.functional.normalize(scores.gather(1, ids), p=1), ids
    groups = options.get("num_expert_group", 1), options.get("topk_group", 1)
    return cpu_router._grouped_topk(logits, TOP_K, options.get("renormalize", True), *groups, scoring, scale, bias)


@pytest.mark.parametrize("name", ROUTERS)
def test_our_routing_replaces_the_cuda_router(name):
    options = router_options(ROUTERS[name], EXPERTS)
    router = create_fused_moe_router(TOP_K, EXPERTS, **options)
    assert routing_of(router, EXPERTS) is not None
    take_over_top_k(router, EXPERTS)
    x, logits = inputs(40, experts=EXPERTS)
    weights, ids = router.select_experts(x, logits, torch.int64)
    assert ids.dtype == torch.int64
    torch.testing.assert_close(_by_expert(weights, ids), _by_expert(*_torch_routing(logits, options)))


def test_a_scale_that_vllms_router_drops_is_dropped():
    assert routing_of(create_fused_moe_router(TOP_K, EXPERTS, routed_scaling_factor=2.5), EXPERTS).scale == 1


_BIASED = {"scoring_func": "sigmoid", "biased": True}


@pytest.mark.parametrize(
    "case",
    [
        {"custom_routing_function": print},
        {"scoring_func": "sqrtsoftplus", "hash_indices_table": torch.zeros(4, TOP_K, dtype=torch.int32)},
        {**_BIASED, "bias_vl": torch.zeros(EXPERTS)},
        {**_BIASED, "num_fused_shared_experts": 1},
        {**_BIASED, "zero_expert_type": "identity", "num_logical_experts": EXPERTS},
        {"use_grouped_topk": True, "num_expert_group": EXPERTS, "topk_group": 4},
        {"use_grouped_topk": True, "num_expert_group": 3, "topk_group": 2},
        {"use_grouped_topk": True, "num_expert_group": 8, "topk_group": 1},
    ],
    ids=["callable", "hash", "vision", "fused-shared", "zero-experts", "groups-of-one", "uneven", "too-few"],
)
def test_other_routers_stay_with_vllm(case):
    router = create_fused_moe_router(TOP_K, EXPERTS, **router_options(case, EXPERTS))
    assert routing_of(router, EXPERTS) is None


def test_a_subclass_stays_with_vllm():
    class ModelsOwnRouter(FusedTopKRouter):
        pass

    assert routing_of(ModelsOwnRouter(TOP_K, EXPERTS), EXPERTS) is None


def test_a_vision_bias_attached_later_returns_routing_to_vllm(monkeypatch):
    router = create_fused_moe_router(TOP_K, EXPERTS, **router_options(_BIASED, EXPERTS))
    take_over_top_k(router, EXPERTS)
    router.bias_vl = torch.zeros(EXPERTS)
    monkeypatch.setattr(type(router), "_compute_routing", lambda *args, **kwargs: "vLLM routed")
    assert router._compute_routing(*inputs(2, experts=EXPERTS), None) == "vLLM routed"
