"""Tuned tables: JSON files of plans, found by a name made from the GPU and the problem. See docs/tables.md."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import ck_moe_configs
from ck_moe.limits import find_fault
from ck_moe.plans import GroupedPlan, OneKernelPlan, Plan, Problem, VectorPlan

VERSION = 1
SHIPPED = Path(ck_moe_configs.__file__).parent

# Pairs of (most tokens, plan), ascending. The last plan also takes all larger counts.
Schedule = tuple[tuple[int, Plan], ...]
_KINDS: dict[str, type[Plan]] = {"vector": VectorPlan, "one_kernel": OneKernelPlan, "grouped": GroupedPlan}


def _weights_name(problem: Problem) -> str:
    """Everything about the weights that decides which plans can run, or how fast."""
    scheme = problem.scheme
    if scheme is None:
        return f"{problem.weight_bits}bit"
    blocks = dict.fromkeys("x".join(str(n or "all") for n in block) for block in (scheme.w13_block, scheme.w2_block))
    flags = {"zeros": scheme.zero_points, "a8": scheme.quantize_inputs, "smooth": problem.smoothed}
    return "_".join([scheme.format, *blocks, *(name for name, is_set in flags.items() if is_set)])


def table_name(problem: Problem) -> str:
    gpu, weights = f"{problem.device.arch}x{problem.device.processors}", _weights_name(problem)
    spread = "" if problem.global_experts == problem.experts else f"of{problem.global_experts}"
    shape = f"e{problem.experts}{spread}-k{problem.top_k}-h{problem.hidden}-i{problem.intermediate}"
    return f"{gpu}-{weights}-{shape}{'' if problem.gated else '-nogate'}.json"


def own_folder() -> Path:
    """Where the user's tables are read from, and tuned ones written."""
    default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "ck-moe")
    return Path(os.path.expanduser(os.environ.get("VLLM_CK_MOE_CONFIGS") or default))


def find_table(problem: Problem) -> Path | None:
    folders = [SHIPPED]
    if os.path.isdir(own := own_folder()):  # Path.is_dir raises where a container's user may not enter its home.
        folders.insert(0, own)
    elif named := os.environ.get("VLLM_CK_MOE_CONFIGS"):
        raise ValueError(f"VLLM_CK_MOE_CONFIGS={named} is not a folder")
    return next((path for folder in folders if (path := folder / table_name(problem)).exists()), None)


def read_table(path: Path, problem: Problem) -> Schedule:
    try:
        return _parse(json.loads(path.read_bytes()), problem)
    except json.JSONDecodeError as error:
        raise ValueError(f"tuned table {path} is not valid JSON: {error}") from error
    except (OSError, ValueError) as error:
        raise ValueError(f"tuned table {path}: {error}") from error


def format_table(schedule: Schedule) -> str:
    names = {kind: name for name, kind in _KINDS.items()}
    rows = ({"up_to": most, names[type(plan)]: dataclasses.asdict(plan)} for most, plan in schedule)
    return f'{{"version": {VERSION}, "plans": [\n  ' + ",\n  ".join(map(json.dumps, rows)) + "\n]}\n"


def _parse(table: Any, problem: Problem) -> Schedule:
    if not isinstance(table, dict) or "version" not in table:
        raise ValueError("it has no version")
    if table["version"] != VERSION:
        raise ValueError(f"it has version {table['version']!r}, and this release reads version {VERSION}")
    if not isinstance(table.get("plans"), list) or not table["plans"]:
        raise ValueError("it has no list of plans")
    schedule: list[tuple[int, Plan]] = []
    for number, row in enumerate(table["plans"], 1):
        try:
            schedule.append(_parse_row(row, problem, schedule[-1][0] if schedule else 0))
        except ValueError as error:
            raise ValueError(f"plan {number}: {error}") from error
    if not isinstance(schedule[-1][1], GroupedPlan):
        raise ValueError("the last plan takes all larger batches, so it must be grouped")
    return tuple(schedule)


def _parse_row(row: Any, problem: Problem, previous: int) -> tuple[int, Plan]:
    name = next((name for name in _KINDS if isinstance(row, dict) and set(row) == {"up_to", name}), None)
    if name is None:
        raise ValueError("it must hold up_to and either vector, one_kernel or grouped")
    most = row["up_to"]
    if type(most) is not int or most <= previous:
        raise ValueError(f"up_to must be a whole number above {previous}, not {most!r}")
    plan: Plan = _record(_KINDS[name], row[name])
    if fault := find_fault(plan, problem):
        raise ValueError(fault)
    if not isinstance(plan, GroupedPlan) and most > plan.tokens:
        raise ValueError(f"it takes at most {plan.tokens} tokens, and cannot take up to {most}")
    return most, plan


def _record(kind: Any, settings: Any) -> Any:
    if not isinstance(settings, dict):
        raise ValueError(f"expected an object, not {settings!r}")
    types = {field.name: field.type for field in dataclasses.fields(kind)}
    values: dict[str, Any] = {}
    for name, value in settings.items():
        if name not in types:
            raise ValueError(f"unknown setting {name!r}")
        values[name] = _record(types[name], value) if dataclasses.is_dataclass(types[name]) else value
        if type(values[name]) is not types[name]:
            raise ValueError(f"{name} cannot be {value!r}")
    return kind(**values)
