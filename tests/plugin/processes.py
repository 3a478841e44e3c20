"""Two ranks, each in a process of its own."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import torch

RANKS = 2


def on_two_ranks(module, jobs, folder):
    """Run `module FOLDER RANK` on the jobs in FOLDER/jobs.json. Returns what each rank saved as FOLDER/RANK.pt."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"OMP_NUM_THREADS": "1"}}
        commands = ([sys.executable, "-m", module, str(folder), str(rank)] for rank in range(RANKS))
        processes = [
            stack.enter_context(subprocess.Popen(each, stdout=log, stderr=log, **options)) for each in commands
        ]
        for process in processes:
            stack.callback(process.kill)
        assert all(process.wait(900) == 0 for process in processes), (folder / "log").read_text()[-8000:]
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]
