"""Notes and progress, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from fslcli.runtime import distributed

SECONDS_BETWEEN_LINES = 20


class Advance(Protocol):
    def __call__(self, amount: float, status: str = "") -> None: ...


def note(message: str) -> None:
    if distributed.is_main():
        print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(
    title: str,
    total: int | None,
    unit: str,
    done: int = 0,
    effort: Callable[[float], float] = float,
) -> Iterator[Advance]:
    """Show a progress bar on a terminal, and elsewhere print a line now and then.

    `done` counts the units that an earlier run finished. If units differ in cost, `effort(n)` is
    the cost of the first n, for estimating the time left.
    """
    start = last_line = time.monotonic()
    position, latest = float(done), ""

    def summary() -> str:
        rate = (position - done) / max(time.monotonic() - start, 1e-9)
        parts = [f"{int(position + 1e-6):,}" + (f"/{total:,}" if total else "") + f" {unit}s"]
        if rate:
            parts.append(f"{rate:,.1f}/s" if rate >= 1 else f"{1 / rate:,.1f} s each")
        if rate and total:
            remaining, spent = effort(total) - effort(position), effort(position) - effort(done)
            left = (time.monotonic() - start) * remaining / spent
            parts.append(f"{timedelta(seconds=round(max(left, 0)))} left")
        return ", ".join(filter(None, [*parts, latest]))

    bar = None
    if distributed.is_main() and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[summary]}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        task = bar.add_task(title, total=total, completed=done, summary=summary())
        bar.start()

    def advance(amount: float, status: str = "") -> None:
        nonlocal position, latest, last_line
        position, latest = position + amount, status or latest
        if bar:
            bar.update(task, completed=position, summary=summary())
        elif time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            note(f"{title}: {summary()}")

    try:
        yield advance
    finally:
        if bar:
            bar.stop()
    count = round(position if total is None else total) - done
    units = unit if count == 1 else f"{unit}s"
    ending = f"{count:,} {units} in {time.monotonic() - start:,.1f} s"
    note(f"{title}: " + ", ".join(filter(None, [ending, latest])))
