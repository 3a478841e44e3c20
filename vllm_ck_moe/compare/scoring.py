"""Teacher-forced log-probabilities of a text from one server, in prefill and in decode."""

import contextlib
import itertools
import math
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_ck_moe.compare import CompareError
from vllm_ck_moe.compare.client import Client

PHASES = ("prefill", "decode")
FEWEST_TOKENS = 64
PASSAGE_TOKENS = 256
DECODE_BATCHES = (1, 2, 3, 4, 7, 16, 32)  # The odd sizes leave padding rows in their CUDA graphs.
FIRST_SCORED = 2  # A decode step needs a prompt and a token after it.
_LONGEST_TOKEN = 16  # in characters, as a generous mean


class Place(NamedTuple):
    passage: int
    position: int


class Score(NamedTuple):
    logprob: float  # of the text's token
    best: int  # the server's likeliest token


Passages = list[list[int]]
Scores = dict[Place, Score]


@dataclass(frozen=True)
class Scored:
    passages: Passages
    phases: dict[str, Scores]


def cut_passages(client: Client, text: str, most_tokens: int) -> Passages:
    """The start of the text, with up to `most_tokens` places to score. Each passage opens as any prompt would."""
    with _expecting_vllm(client):
        opening, longest = client.tokenize("", special_tokens=True)
        tokens, _ = client.tokenize(text[: _LONGEST_TOKEN * most_tokens], special_tokens=False)
        length = min(PASSAGE_TOKENS, longest - 1)
    passages: Passages = []
    left = most_tokens
    while left and (room := min(length, left + FIRST_SCORED) - len(opening)) > 0:
        passage, tokens = opening + tokens[:room], tokens[room:]
        if len(passage) <= max(FIRST_SCORED, len(opening)):
            break
        passages.append(passage)
        left -= len(passage) - FIRST_SCORED
    if (count := most_tokens - left) < min(FEWEST_TOKENS, most_tokens):
        raise CompareError(f"the text has {count} tokens to score, and a verdict needs at least {FEWEST_TOKENS}")
    return passages


def places(passages: Passages) -> list[Place]:
    return [Place(index, at) for index, passage in enumerate(passages) for at in range(FIRST_SCORED, len(passage))]


def score(client: Client, passages: Passages, advance: Callable[[int], None] = lambda _: None) -> Scored:
    """`advance` is told of each place that has been decoded, which is where the time goes."""
    # The salt shuts out what the prefix cache holds from before, perhaps from other weights.
    options = {"temperature": 0, "ignore_eos": True, "cache_salt": uuid.uuid4().hex}
    with _expecting_vllm(client):
        # The first passage goes alone, so that an idle server scores it to the same bits every time.
        prefill = _prefill(client, passages, range(1), options)
        if len(passages) > 1:
            prefill |= _prefill(client, passages, range(1, len(passages)), options)
        decode: Scores = {}
        for batch in _decode_batches(passages):
            decode |= _decode(client, passages, batch, options)
            advance(len(batch))
        if not all(math.isfinite(each.logprob) for scores in (prefill, decode) for each in scores.values()):
            raise CompareError(f"{client.label} gave a log-probability that is not a finite number")
    return Scored(passages, dict(zip(PHASES, (prefill, decode), strict=True)))


def _prefill(client: Client, passages: Passages, indices: range, options: dict[str, Any]) -> Scores:
    """vLLM reads nothing from its prefix cache for a request with prompt_logprobs."""
    choices = client.complete([passages[index] for index in indices], max_tokens=1, prompt_logprobs=1, **options)
    scores = {}
    for index, choice in zip(indices, choices, strict=True):
        for position in range(FIRST_SCORED, len(passages[index])):
            step = {int(token): entry["logprob"] for token, entry in choice["prompt_logprobs"][position].items()}
            scores[Place(index, position)] = Score(step[passages[index][position]], _likeliest(step))
    return scores


def _decode_batches(passages: Passages) -> Iterator[list[Place]]:
    """One request can force only one token, so a batch holds places that follow the same one."""
    following = defaultdict(list)
    for place in places(passages):
        following[passages[place.passage][place.position - 1]].append(place)
    sizes = itertools.cycle(DECODE_BATCHES)
    for group in following.values():
        while group:
            size = next(sizes)
            yield group[:size]
            del group[:size]


def _decode(client: Client, passages: Passages, batch: list[Place], options: dict[str, Any]) -> Scores:
    """Generate two tokens, the first forced to be the text's. The second comes from a true decode step on it.

    vLLM reports log-probabilities from before `allowed_token_ids` masks them.
    """
    prompts = [passages[index][: position - 1] for index, position in batch]
    targets = [passages[index][position] for index, position in batch]
    forced = passages[batch[0].passage][batch[0].position - 1]

    def second_steps(**asked: Any) -> Iterator[dict[int, float]]:
        asked |= {"allowed_token_ids": [forced], "return_tokens_as_token_ids": True}
        for choice in client.complete(prompts, max_tokens=2, logprobs=1, **asked, **options):
            step = choice["logprobs"]["top_logprobs"][1]
            yield {int(token.removeprefix("token_id:")): logprob for token, logprob in step.items()}

    # A reply holds either the tokens that were asked for or the likeliest.
    replies = zip(batch, targets, second_steps(logprob_token_ids=sorted(set(targets))), second_steps(), strict=True)
    return {place: Score(named[target], _likeliest(top)) for place, target, named, top in replies}


def _likeliest(step: dict[int, float]) -> int:
    return max(sorted(step), key=step.__getitem__)


@contextlib.contextmanager
def _expecting_vllm(client: Client) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError):
        raise CompareError(f"{client.label} does not give tokens and log-probabilities as vLLM 0.36 does") from None
