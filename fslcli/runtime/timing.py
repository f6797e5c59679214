"""Timing a little of some work, to tell how long all of it will take."""

import gc
import statistics
import time
from collections.abc import Callable
from functools import partial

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
    """As in timeit, garbage is not collected meanwhile. One pass can outlast a whole trial."""
    was_enabled, start = gc.isenabled(), clock()
    gc.disable()
    try:
        work()
        return clock() - start
    finally:
        if was_enabled:
            gc.enable()


def seconds_per_call(work: Callable[[], object], warm_up: int, max_calls: int = 200) -> float:
    """The mean over calls for about `TRIAL_SECONDS`, after `warm_up` calls that do not count."""
    for _ in range(warm_up):
        work()
    seconds = [timed(work)]
    while sum(seconds) < TRIAL_SECONDS and len(seconds) < max_calls:
        seconds.append(timed(work))
    return statistics.fmean(seconds)


def seconds_for_size(work: Callable[[int], object], size: int, first: int = 1) -> float:
    """How long `work(size)` would take, judged by growing sizes from `first` on.

    Batched work has a fixed cost too, so sizes grow until that no longer hides the cost of an item.
    """
    smaller, smaller_seconds, tried = 0, 0.0, min(first, size)
    while True:
        try:
            seconds = timed(partial(work, tried))
        except (MemoryError, RuntimeError) as error:
            if not (smaller and is_out_of_memory(error)):
                raise
            return smaller_seconds * size / smaller  # The real work takes smaller batches too.
        is_proportional = smaller and seconds >= 0.75 * smaller_seconds * tried / smaller
        # Items get dearer once a batch outgrows the processor's cache, so sizes go on for longer.
        is_steady = is_proportional and seconds >= 2 * TRIAL_SECONDS
        if tried == size or is_steady or seconds >= MAX_TRIAL_SECONDS:
            break
        is_mostly_fixed = seconds < min(1.25 * smaller_seconds, MAX_TRIAL_SECONDS / 2)
        growth = 8 if is_mostly_fixed else 4 if seconds < TRIAL_SECONDS / 2 else 2
        smaller = tried
        smaller_seconds = seconds
        tried = min(size, growth * tried)
    if seconds < MAX_TRIAL_SECONDS / 2:  # The first call of a size also pays for fresh memory.
        seconds = seconds_per_call(partial(work, tried), warm_up=0, max_calls=4)
    # Noise in two timings must not make an item free, or dearer than its share of the whole.
    share = seconds / tried
    slope = (seconds - smaller_seconds) / (tried - smaller)
    return seconds + (size - tried) * min(share, max(slope, share / (1.5 if is_steady else 20)))
