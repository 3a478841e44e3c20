"""How far an engine's log-probabilities are from those that transformers gives in float32."""

import contextlib
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from ck_moe import reference


class Scored(NamedTuple):
    """A prompt with its reply, and an engine's log-probability of each token after the first."""

    tokens: list[int]
    logprobs: list[float]


class RoundedExpertInputs(TorchFunctionMode):
    """Rounds the inputs of both expert GEMMs, as a checkpoint with fp8 blocks or one in int8 asks."""

    def __init__(self, format):
        super().__init__()
        self._rounding = format, 128 if format == "fp8" else None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and getattr(args[1]._base, "ndim", 0) == 3:  # one of a stack
            args = reference.round_activations(args[0], *self._rounding).to(args[0].dtype), *args[1:]
        return function(*args, **kwargs or {})


def score_with_transformers(folder, sequences, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager", use_kernels=False)
    scored = []
    with torch.no_grad():
        for tokens in sequences:
            ids = torch.tensor(tokens)
            logprobs = model(ids[None]).logits[0, :-1].float().log_softmax(-1)
            scored.append(Scored(tokens, logprobs.gather(1, ids[1:, None]).flatten().tolist()))
    return scored


def gaps(folder, scored):
    return differences(scored, score_with_transformers(folder, [sequence.tokens for sequence in scored]))


def differences(scored, others):
    """One absolute difference for each token."""
    return torch.cat(
        [(torch.tensor(a.logprobs) - torch.tensor(b.logprobs)).abs() for a, b in zip(scored, others, strict=True)]
    )


def assert_as_close_as_bfloat16(folder, scored, fp8_inputs=False):
    """As close to float32 as transformers' own bfloat16 is."""
    with RoundedExpertInputs("fp8") if fp8_inputs else contextlib.nullcontext():
        theirs = score_with_transformers(folder, [sequence.tokens for sequence in scored], torch.bfloat16)
    # The median, because so few tokens let one flipped near-tie decide the mean.
    assert gaps(folder, scored).median() <= 1.5 * gaps(folder, theirs).median()


def random_prompts(lengths, vocabulary, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, vocabulary, (length,), generator=generator).tolist() for length in lengths]
