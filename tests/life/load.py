"""Many clients at once, with requests of mixed lengths, some of whom hang up."""

import asyncio
import json
import math
import random
from typing import NamedTuple

import aiohttp

LONGEST_PROMPT, LONGEST_REPLY = 1000, 48
# Asked for by those who hang up, so that their requests are still running then.
NEVER_AWAITED = 1000


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int
    stream: bool
    hangs_up_after: int | None  # tokens


def random_requests(count, vocabulary, seed=0):
    """Prompt lengths are spread evenly over their logarithm. One request in ten is aborted."""
    draw, requests = random.Random(seed), []
    for index in range(count):
        prompt = draw.choices(range(1, vocabulary), k=round(math.exp(draw.uniform(0, math.log(LONGEST_PROMPT)))))
        if index % 10 == 0:
            requests.append(Request(prompt, NEVER_AWAITED, True, draw.randrange(8)))
        else:
            requests.append(Request(prompt, draw.randint(1, LONGEST_REPLY), draw.random() < 0.5, None))
    return requests


def send_all(url, model, requests, concurrency):
    """Raises unless each request that is awaited gets all its tokens, with finite log-probabilities."""

    async def client(session, waiting):
        for request in waiting:
            await _send(session, model, request)

    async def clients():
        waiting = iter(requests)
        async with aiohttp.ClientSession(url, raise_for_status=True) as session:
            await asyncio.gather(*(client(session, waiting) for _ in range(concurrency)))

    asyncio.run(clients())


async def _send(session, model, request):
    body = {"model": model, "prompt": request.prompt, "max_tokens": request.new_tokens, "stream": request.stream}
    logprobs = []
    async with session.post("/v1/completions", json=body | {"ignore_eos": True, "logprobs": 0}) as response:
        replies = _replies(response, request.stream)
        while request.hangs_up_after is None or len(logprobs) < request.hangs_up_after:
            if (reply := await anext(replies, None)) is None:
                assert len(logprobs) == request.new_tokens
                break
            assert "error" not in reply, reply
            logprobs += reply["choices"][0]["logprobs"]["token_logprobs"]
        else:
            response.close()
    assert all(-9999 < logprob <= 0 for logprob in logprobs), logprobs  # vLLM reports minus infinity as -9999


async def _replies(response, stream):
    if not stream:
        yield await response.json()
        return
    async for line in response.content:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))
