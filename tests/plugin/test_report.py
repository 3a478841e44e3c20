import pytest
import torch

from tests.plugin.bare_layer import LoadedLayer, build
from vllm_ck_moe.report import describe_model


@pytest.mark.usefixtures("config")
def test_a_stack_of_shared_experts_beside_vllms_layer_is_no_moe_layer():
    """As in Inkling."""
    shared = torch.nn.ParameterDict({"w13_weight": torch.empty(2, 2, 2)})
    block = torch.nn.ModuleDict({"experts": LoadedLayer.of(build()).runner, "sink_experts": shared})
    assert list(describe_model(torch.nn.ModuleList([block]))) == ["0.experts"]
    assert list(describe_model(torch.nn.ModuleList([shared]))) == ["0"]
