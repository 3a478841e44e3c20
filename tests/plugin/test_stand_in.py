"""Whatever a loader does with a converted matrix, it sees the plain tensor."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ck_moe
from ck_moe_weights import panels
from ck_moe_weights.marker import Matrix
from tests.plugin.bare_layer import DEVICE
from vllm_ck_moe.converted import Converted

SHAPE = 3, 40, 96
KINDS = {"tiles": {}, "packed": {"packed": True}, "packed-transposed": {"packed": True, "transposed": True}}

# The first group needs no values.
WINDOWS = {
    "narrow rows": lambda t: t.narrow(-2, t.size(-2) // 5, t.size(-2) // 2),
    "narrow columns": lambda t: t.narrow(t.dim() - 1, t.shape[-1] // 3, t.shape[-1] // 3),
    "chunk": lambda t: t.chunk(3, dim=-2)[-1] if t.shape[-2] else t,
    "slices": lambda t: t[..., 1:-2],
    "leading slice": lambda t: t[:32],
    "expert": lambda t: t[-1] if t.ndim == 3 else t.unsqueeze(0),
    "experts": lambda t: t[torch.tensor([0, 0])] if t.ndim == 3 else t.t(),
    "iterate": lambda t: list(t)[-1] if t.ndim == 3 else t.mT,
    "transpose": lambda t: t.transpose(-1, -2),
    "permute": lambda t: t.permute(0, 2, 1).contiguous() if t.ndim == 3 else t,
    "same view": lambda t: t.contiguous().view(*t.shape),
}
VALUES = {
    "steps": lambda t: t[..., ::2],
    "rows": lambda t: t.unbind(-2)[0],
    "reshape": lambda t: t.reshape(-1),
    "view": lambda t: t.contiguous().view(-1),
    "bits": lambda t: t.contiguous().view(torch.int16),
    "function": lambda t: torch.cat([t, t]),
    "to": lambda t: t.to(DEVICE, torch.float32).cpu(),
    "first axes": lambda t: t.transpose(0, 1),
}


def _pair(kind):
    plain = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).bfloat16()
    if kind != "tiles":
        rows = plain.mT if kind == "packed-transposed" else plain
        rows.copy_(ck_moe.unpack_weights(ck_moe.pack_weights(rows)))
    matrix = Matrix("experts", "down", SHAPE, **KINDS[kind])
    return Converted(matrix, panels.store(matrix, plain)), plain


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(list(KINDS)), st.lists(st.sampled_from(list(WINDOWS)), max_size=4), st.sampled_from(list(VALUES))
)
def test_it_acts_as_the_plain_tensor(kind, cuts, use):
    stand_in, plain = _pair(kind)
    for cut in cuts:
        stand_in, plain = WINDOWS[cut](stand_in), WINDOWS[cut](plain)
    assert isinstance(stand_in, Converted)
    assert (stand_in.shape, stand_in.dtype, stand_in.nbytes) == (plain.shape, plain.dtype, plain.nbytes)
    assert torch.equal(torch.empty(plain.shape, dtype=plain.dtype, device=DEVICE).copy_(stand_in).cpu(), plain)
    if plain.numel():
        assert torch.equal(torch.clone(VALUES[use](stand_in)), VALUES[use](plain))


def test_assignment_copies_the_plain_values():
    stand_in, plain = _pair("tiles")
    target = torch.zeros_like(plain)
    target[1] = stand_in[2]
    assert torch.equal(target[1], plain[2])


def test_a_change_in_place_is_refused_as_it_would_be_lost():
    stand_in, plain = _pair("tiles")
    with pytest.raises(AttributeError, match="has no 'mul_'"):
        stand_in.mul_(2)
    with pytest.raises(TypeError):
        stand_in[0] = plain[1]
    with pytest.raises(TypeError):
        stand_in *= 2
