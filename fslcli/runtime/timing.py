"""Timing a little of some work, to tell how long all of it will take."""

import statistics
import time
from collections.abc import Callable

from fslcli.runtime.memory import is_out_of_memory

clock = time.perf_counter
"""Tests and benchmarks put another clock here."""

TRIAL_SECONDS = 0.5
"""A measurement this long is steady enough to extrapolate from."""
MAX_TRIAL_SECONDS = 3.0
"""After a call that took this long, no longer one is tried."""
CPU_WARM_UP_STEPS, CUDA_WARM_UP_STEPS = 1, 25
"""First steps are slow. On a GPU, they choose cuDNN's algorithms and capture graphs."""


def timed(work: Callable[[], object]) -> float:
    start = clock()
    work()
    return clock() - start


def seconds_per_call(work: Callable[[], object], warm_up: int) -> float:
    """The mean over calls for about `TRIAL_SECONDS`, after `warm_up` calls that do not count."""
    for _ in range(warm_up):
        work()
    seconds = [timed(work)]
    while sum(seconds) < TRIAL_SECONDS:
        seconds.append(timed(work))
    return statistics.fmean(seconds)


def seconds_for_size(work: Callable[[int], object], size: int, first: int = 1) -> float:
    """How long `work(size)` would take, judged by growing sizes from `first` on.

    Batched work has a fixed cost too, so sizes grow until that no longer hides the cost of an item.
    """
    tried, seconds = 0, 0.0
    larger = min(first, size)
    while True:
        try:
            longer = timed(lambda: work(larger))  # noqa: B023
        except (MemoryError, RuntimeError) as error:
            if not (tried and is_out_of_memory(error)):
                raise
            return seconds * size / tried  # The real work falls back to smaller batches too.
        is_steady = tried and longer >= max(TRIAL_SECONDS, 0.75 * seconds * larger / tried)
        if larger == size or is_steady or longer >= MAX_TRIAL_SECONDS:
            per_item = min(max(0.0, longer - seconds) / (larger - tried), longer / larger)
            return longer + per_item * (size - larger)
        tried, seconds = larger, longer
        larger = min(size, tried * (4 if seconds < TRIAL_SECONDS / 2 else 2))
