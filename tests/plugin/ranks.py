"""The ranks of one layer in one process. Each has no peers, so the layer's output is the sum of theirs."""

import torch
from vllm.distributed.eplb.eplb_state import compute_logical_maps

from ck_moe import reference
from tests.plugin import all_to_all
from tests.plugin.bare_layer import DEVICE, as_rank, assert_as_promised, seeded
from tests.plugin.processes import RANKS
from tests.plugin.scoring import RoundedExpertInputs

MAX_TOKENS = 32  # that a rank may send


def as_dispatching_rank(monkeypatch, backend, rank):
    """Layers built from here on take one rank's experts, and get their tokens through a stand-in for `backend`."""
    as_rank(monkeypatch, use_ep=True, ep_size=RANKS, ep_rank=rank, dp_size=RANKS, dp_rank=rank, all2all_backend=backend)
    all_to_all.install(monkeypatch, backend, rank, RANKS)


def place_experts(runner, placement):
    """Tell a balanced layer's router which expert is in each slot. Returns where it counts each slot's tokens."""
    tables = compute_logical_maps(torch.tensor([placement]), runner.moe_config.num_logical_experts)
    load = torch.zeros(1, len(placement), dtype=torch.int32, device=DEVICE)
    runner.set_eplb_state(0, load, *(table.to(DEVICE) for table in tables))
    state = runner.router.eplb_state
    state.should_record_tensor = torch.tensor(True, device=DEVICE)
    state.num_unpadded_tokens_tensors = [torch.tensor(MAX_TOKENS, dtype=torch.int32, device=DEVICE)]
    return load[0]


def uneven_inputs(tokens, hidden, experts, seed=0):
    """Magnitudes differ by row and by 128 columns, so that a scale from the wrong place shows."""
    levels = seeded(seed + 1, tokens, -(-hidden // 128), std=0.7).exp2().repeat_interleave(128, 1)[:, :hidden]
    return seeded(seed, tokens, hidden) * levels, seeded(seed + 2, tokens, experts, dtype=torch.float32)


def total(layers, *inputs, **context):
    return sum(layer(*inputs, **context).double() for layer in layers)


def assert_close(actual, expect, format=None):
    """`expect` computes the float64 result. With 8-bit weights, the bound comes from rounding as vLLM does."""
    exact = expect()
    if format not in ("fp8", "int8"):
        return assert_as_promised(actual, exact)
    with RoundedExpertInputs(format):
        rounded = expect()
    error, theirs = (reference.relative_error(result, exact) for result in (actual, rounded))
    assert error.within(reference.RelativeError(*(1.1 * part for part in theirs))), (error, theirs)
