"""The best plan and the changes tried at each token count, kept on disk: the table, and a file beside it."""

import itertools
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from ck_moe import tables
from ck_moe.plans import Plan, Problem
from ck_moe.schedule import schedule

MOST_TOKENS = 16384  # The plan for this many also takes all larger batches.


@dataclass
class Standing:
    """Of the batches of up to some number of tokens."""

    plan: Plan
    tried: set[str] = field(default_factory=set)
    gain: float = 1.0  # over the plan that the first run started from
    microseconds: float | None = None
    finished: bool = False


class Standings:
    def __init__(self, problem: Problem, setup: dict[str, str]) -> None:
        """Starts from the plans that a server would use now. What was tried under another `setup` is tried again."""
        self.path = tables.own_folder() / tables.table_name(problem)
        self._progress, self._setup = self.path.with_suffix(".progress"), setup
        rows = schedule.__wrapped__(problem)  # uncached, since the table changes

        def plan_at(tokens: int) -> Plan:
            return next((plan for most, plan in rows if tokens <= most), rows[-1][1])

        powers = (2**power for power in range(MOST_TOKENS.bit_length()))
        edges = {*powers, *(most for most, _ in rows[:-1] if most < MOST_TOKENS)}
        self.by_tokens = {tokens: Standing(plan_at(tokens)) for tokens in sorted(edges)}
        # Larger batches follow the last winner, unless they had a plan of their own.
        self._beyond = [(most, None if plan == plan_at(MOST_TOKENS) else plan) for most, plan in rows]
        self._beyond = [row for row in self._beyond if row[0] > MOST_TOKENS]
        self._saved_table: str | None = None
        if self.path.exists():
            self._resume()

    def bucket_of(self, tokens: int) -> int:
        return next((most for most in self.by_tokens if tokens <= most), MOST_TOKENS)

    def save(self) -> None:
        rows = [(tokens, each.plan) for tokens, each in self.by_tokens.items()]
        rows += [(most, plan or self.by_tokens[MOST_TOKENS].plan) for most, plan in self._beyond]
        merged = *(row for row, after in itertools.pairwise(rows) if row[1] != after[1]), rows[-1]
        if (table := tables.format_table(merged)) != self._saved_table:
            _replace(self.path, table, durably=True)
            self._saved_table = table
        progress = {
            tokens: {"gain": each.gain, "microseconds": each.microseconds, "tried": sorted(each.tried)}
            for tokens, each in self.by_tokens.items()
        }
        _replace(self._progress, json.dumps({"setup": self._setup, "tokens": progress}), durably=False)

    def _resume(self) -> None:
        try:
            saved = json.loads(self._progress.read_bytes())
            rows = saved["tokens"] if saved["setup"] == self._setup else {}
            progress = {
                int(tokens): (set(row["tried"]), float(row["gain"]), row["microseconds"] and float(row["microseconds"]))
                for tokens, row in rows.items()
            }
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return  # It only saves time.
        for tokens in progress.keys() & self.by_tokens.keys():
            self.by_tokens[tokens] = Standing(self.by_tokens[tokens].plan, *progress[tokens])


def _replace(path: Path, text: str, *, durably: bool) -> None:
    """A reader finds the old file or the new one, even after a kill. `durably` extends that to a loss of power."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("w") as file:
            file.write(text)
            if durably:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
