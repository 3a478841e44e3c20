"""vLLM's load balancer moves each format's shuffled experts between the slots of one rank."""

from unittest import mock

import pytest
import torch
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

from tests.plugin.bare_layer import assert_as_promised
from tests.plugin.checkpoints import CASES
from tests.plugin.folders import converted
from tests.plugin.loaded_model import LoadedModel, engine_config
from tests.plugin.ranks import place_experts

pytestmark = [pytest.mark.xdist_group("checkpoints"), pytest.mark.usefixtures("config")]

# test_engine_ranks.py moves fp8 blocks, int4 with zero points and 12-bit experts between two ranks.
QUANTIZED = ["fp8-tensor-static", "online-fp8-block", "int8", "gptq-biases", "compressed-mxfp4"]


def _balanced(folder, **options):
    """With two redundant experts. vLLM refuses that on one rank, but only as it checks its options."""
    config = engine_config(folder, **options)
    config.parallel_config.enable_eplb, config.parallel_config.eplb_config.num_redundant_experts = True, 2
    return LoadedModel.of(config)


def _output_after_a_rearrangement(model):
    """Every slot gets another expert, and other experts get the second copies."""
    experts = model.layer.moe_config.num_logical_experts
    loaded, wanted = [*range(experts), 0, 1], [*reversed(range(experts)), 2, 3]
    stacks = list(model.runner.get_expert_weights())
    maps, buffers = (torch.tensor([slots]) for slots in (loaded, wanted)), [*map(torch.empty_like, stacks)]
    no_peers = mock.Mock(needs_recv_rows=False)
    rearrange_expert_weights_inplace(*maps, [stacks], buffers, torch.distributed.group.WORLD, no_peers)
    place_experts(model.runner, wanted)
    return model(*model.inputs())


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_format(checkpoints, name):
    model = _balanced(checkpoints(name).folder, **CASES[name].options)
    assert_as_promised(_output_after_a_rearrangement(model), checkpoints(name).expected(*model.inputs()))


@pytest.mark.parametrize("pack", [False, True])
def test_a_converted_folder(sources, pack):
    source = LoadedModel.of(engine_config(sources("fused")))
    output = _output_after_a_rearrangement(_balanced(converted(sources("fused"), pack)))
    assert_as_promised(output, source(*source.inputs()).double())
