"""Compares the estimate of --dry-run with the time that the same command then takes.

python -m benchmarks.dry_run [--cpu-time]

The jobs are small ones on `glyphs`. Both sides run in this process after torch is loaded, so that
start-up, which is easy to estimate, does not flatter the ratios. On a busy machine, --cpu-time with
OMP_NUM_THREADS=1 measures both sides in CPU time. The exit code is 1 if any is off by over a third.
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fslcli
from fslcli.runtime import timing
from fslcli.runtime.memory import keep_freed_memory

PRETRAINING = {"epochs": 2, "epoch_images": 3200}
"""A short run of the default backbone, which is the one that a dry run assumes if there is none."""
TABLES: dict[str, dict[str, Any]] = {
    "features, then ncm": {"method": "ncm", "episodes": 600},
    "ncm, 200,000 episodes": {"method": "ncm", "episodes": 200_000},
    "logistic, 60,000 episodes": {"method": "logistic", "episodes": 60_000},
    "firth, 8,000 episodes": {"method": "firth", "episodes": 8000},
    "lpftfb, 5 episodes": {"method": "lpftfb", "episodes": 5},
    "teachers, then felmi, 5 episodes": {"method": "felmi", "episodes": 5},
}
WITHOUT_BACKBONE = "logistic, 60,000 episodes", "teachers, then felmi, 5 episodes"


def measured(work: Callable[[], Any]) -> tuple[Any, float]:
    start = timing.clock()
    with contextlib.redirect_stderr(io.StringIO()):
        result = work()
    return result, timing.clock() - start


def compare(name: str, estimate: float, truth: float, trial: float) -> float:
    print(
        f"{name:44} {estimate:8.1f} {truth:8.1f} {estimate / truth:8.2f} {trial:8.1f}", flush=True
    )
    return abs(estimate / truth - 1)


def main() -> None:
    if "--cpu-time" in sys.argv:
        timing.clock = time.process_time
    keep_freed_memory()
    torch.optim.SGD([torch.zeros(1)])  # The first optimiser imports much of torch.
    print(f"{'Job, in seconds':44} {'estimate':>8} {'truth':>8} {'ratio':>8} {'dry run':>8}")
    with tempfile.TemporaryDirectory() as folder:
        workspace = Path(folder)
        commands = {
            "conversion, then pretraining": partial(fslcli.pretrain, settings=PRETRAINING),
            **{name: partial(fslcli.benchmark, **flags) for name, flags in TABLES.items()},
        }
        errors, truths = [], {}
        for name, command in commands.items():
            forecast, trial = measured(partial(command, workspace=workspace, dry_run=True))
            _, truths[name] = measured(partial(command, workspace=workspace))
            errors.append(compare(name, forecast.seconds, truths[name], trial))

        print("The same rows with no backbone yet, timed on made-up features and random weights:")
        for path in workspace.glob("*.h5"):
            if not path.name.startswith("images"):
                path.unlink()
        for name in WITHOUT_BACKBONE:
            forecast, trial = measured(partial(commands[name], workspace=workspace, dry_run=True))
            rows = sum(job.seconds for job in forecast.jobs if job.kind in ("labels", "results"))
            errors.append(compare(name, rows, truths[name], trial))
    median, worst = statistics.median(errors), max(errors)
    print(f"Off by {median:.0%} at the median, and by {worst:.0%} at worst.")
    sys.exit(worst > 1 / 3)


if __name__ == "__main__":
    main()
