"""Which plan serves which token count."""

import functools
import itertools

from ck_moe.plans import Plan, Problem
from ck_moe.routing import FEW_ROWS
from ck_moe.rule_of_thumb import guess_plan
from ck_moe.sort import ONE_LAUNCH_SLOTS
from ck_moe.tables import Schedule, find_table, read_table

_GUESSED_TOKENS = tuple(2**power for power in range(18))


@functools.cache
def schedule(problem: Problem) -> Schedule:
    """Read once: a table that changed under a running server would call for new kernels and more workspace."""
    if path := find_table(problem):
        return read_table(path, problem)
    guesses = [(tokens, guess_plan(problem, tokens)) for tokens in _GUESSED_TOKENS]
    return (*(row for row, after in itertools.pairwise(guesses) if row[1] != after[1]), guesses[-1])


def choose_plan(problem: Problem, tokens: int) -> Plan:
    rows = schedule(problem)
    return next((plan for most, plan in rows if tokens <= most), rows[-1][1])


def plan_source(problem: Problem) -> str:
    schedule(problem)  # a damaged table is not a source
    path = find_table(problem)
    return f"table {path}" if path else "rule of thumb"


def warmup_token_counts(problem: Problem, max_tokens: int) -> list[int]:
    """The last token count of each stretch that runs the same kernels, up to `max_tokens`."""
    edges = {most for most, _ in schedule(problem)[:-1]} | {
        FEW_ROWS,
        *(slots // problem.top_k for slots in ONE_LAUNCH_SLOTS),
    }
    return sorted({min(edge, max_tokens) for edge in edges | {max_tokens}})
