"""What the tuning of one table came to, for people and as JSON."""

from dataclasses import asdict
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from ck_moe.plans import OneKernelPlan, Plan, VectorPlan
from vllm_ck_moe.tune.search import Search


def as_json(search: Search) -> dict[str, Any]:
    standings = {tokens: search.standings.by_tokens[tokens] for tokens in search.token_counts}
    return {
        "table": str(search.standings.path),
        "finished": all(each.finished for each in standings.values()),
        "gain": geometric_mean(each.gain for each in standings.values()),
        "rows": [{"up_to": tokens} | asdict(each) | {"tried": len(each.tried)} for tokens, each in standings.items()],
        "trials": [
            {"tokens": tokens, "best": asdict(best), "challenger": asdict(challenger)} | outcome._asdict()
            for tokens, best, challenger, outcome in search.trials
        ],
    }


def show(search: Search, console: Console) -> None:
    summary = as_json(search)
    numbers = (Column(name, justify="right") for name in ("Up to tokens", "Time, us", "Gain", "Tried"))
    table = Table(*numbers, "Plan", box=box.SIMPLE_HEAD)
    for row in summary["rows"]:
        time = "" if row["microseconds"] is None else f"{row['microseconds']:,.1f}"
        plan = search.standings.by_tokens[row["up_to"]].plan
        table.add_row(f"{row['up_to']:,}", time, f"{row['gain']:.2f}", str(row["tried"]), _described(plan))
    console.print(table)
    lines = [f"{summary['table']} is {summary['gain']:.2f}x as fast as the plans that tuning started from."]
    if dropped := sum(trial.outcome.fault is not None for trial in search.trials):
        lines.append(f"{dropped} of {len(search.trials)} candidates did not work and were dropped; --json says why.")
    if not summary["finished"]:
        lines.append("The budget ended with candidates left. Run it again to carry on.")
    console.print("\n".join(lines), soft_wrap=True)


def _described(plan: Plan) -> str:
    if isinstance(plan, VectorPlan):
        return "matrix-vector products"
    if isinstance(plan, OneKernelPlan):
        return f"one kernel, slices of {plan.slice}"
    return f"grouped, tiles of {plan.tile} tokens{', quantized' if plan.quantize else ''}"
