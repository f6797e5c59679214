"""Times each case beside its baseline: python -m benchmarks.speed [WORD ...], where words choose cases by name.

The sides take turns, each in its own process, so that ours alone has the command line's allocator settings.
"""

import contextlib
import io
import multiprocessing
import platform
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.cases import Case, cases, wide_cases
from benchmarks.sides import Bench, Done
from fslcli.runtime.device import Runtime, choose_runtime
from fslcli.runtime.memory import keep_freed_memory
from fslcli.runtime.threads import CORES

ROUNDS = 3


@lru_cache(maxsize=1)
def _sides(name: str, folder: Path, side: int) -> tuple:
    folder.mkdir(parents=True, exist_ok=True)
    runtime = choose_runtime()
    if side and runtime.cuda:
        torch.backends.cudnn.allow_tf32 = True  # torch's default, which a plain loop would keep.
    [case] = [each for each in cases(runtime.cuda) + wide_cases() if each.name == name]
    return case.make(Bench(runtime, folder))


def _once(name: str, folder: Path, side: int) -> tuple[float, Done]:
    with contextlib.redirect_stderr(io.StringIO()):
        work = _sides(name, folder / str(side), side)[side]
        start = time.perf_counter()
        done = work()  # Its score is read from the device, so the device has finished.
        return (done.seconds or time.perf_counter() - start) / done.units, done


def convolution_ceiling(runtime: Runtime) -> float:
    """FLOP/s of the library's forward convolution, at a shape that suits it."""
    batch = 1024 if runtime.cuda else 64
    tensors = torch.randn(batch, 320, 8, 8), torch.randn(320, 320, 3, 3)
    inputs, weight = (
        each.to(runtime.device, runtime.dtype, memory_format=torch.channels_last)
        for each in tensors
    )
    best = float("inf")
    for _ in range(8):
        start = time.perf_counter()
        [F.conv2d(inputs, weight, padding=1) for _ in range(5)][-1][0, 0, 0, 0].item()
        best = min(best, (time.perf_counter() - start) / 5)
    return 2 * batch * 64 * weight.numel() / best


def _duration(seconds: float) -> str:
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{seconds / size:.3g} {unit}"


def report(chosen: list[Case], rounds: int = ROUNDS) -> None:
    runtime = choose_runtime()
    ceiling = convolution_ceiling(runtime)
    hardware = f"{platform.machine()}, {CORES} cores, {torch.backends.cpu.get_cpu_capability()}"
    print(f"{hardware}; {runtime.provenance()}; median of {rounds}\n")
    print("| Work | Baseline | Per | fsl | Baseline | Ratio | Scores | Of ceiling (GFLOP/s) |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    spawn = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn, keep_freed_memory) as ours,
        ProcessPoolExecutor(1, spawn) as theirs,
    ):
        for case in chosen:
            with tempfile.TemporaryDirectory() as folder:
                _warm_up, *turns = (
                    [
                        pool.submit(_once, case.name, Path(folder), side).result()
                        for side, pool in enumerate((ours, theirs))
                    ]
                    for _ in range(rounds + 1)
                )
            fast, slow = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
            (_, mine), (_, other) = turns[-1]
            # On a shared machine the ceiling drifts, so the best one seen counts.
            ceiling = max(ceiling, convolution_ceiling(runtime)) if mine.flops else ceiling
            share = (
                f"{mine.flops / fast / ceiling:.0%} of {ceiling / 1e9:,.0f}" if mine.flops else ""
            )
            cells = (
                case.name,
                case.baseline,
                case.unit,
                _duration(fast),
                _duration(slow),
                f"{slow / fast:,.1f}x",
            )
            print(
                f"| {' | '.join(cells)} | {mine.score:.1f} / {other.score:.1f} | {share} |",
                flush=True,
            )


if __name__ == "__main__":
    every = cases(torch.cuda.is_available()) + wide_cases()
    report(
        [
            case
            for case in every
            if not sys.argv[1:] or any(word in case.name for word in sys.argv[1:])
        ]
    )
