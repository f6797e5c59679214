"""Times each case beside its baseline: python -m benchmarks.speed [WORD ...]

Words choose cases by name. The two sides take turns, each in its own process, so that only ours
has the command line's allocator settings.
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
    [case] = [case for case in cases(runtime.cuda) + wide_cases() if case.name == name]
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
        tensor.to(runtime.device, runtime.dtype, memory_format=torch.channels_last)
        for tensor in tensors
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


def _new_processes() -> tuple[ProcessPoolExecutor, ProcessPoolExecutor]:
    """One for our side, and one for the baseline."""
    spawn = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, spawn, keep_freed_memory), ProcessPoolExecutor(1, spawn)


def report(chosen: list[Case], rounds: int = ROUNDS) -> dict[str, str]:
    """Print a table, and return the error of each case that failed."""
    runtime = choose_runtime()
    ceiling = convolution_ceiling(runtime)
    hardware = f"{platform.machine()}, {CORES} cores, {torch.backends.cpu.get_cpu_capability()}"
    print(f"{hardware}; {runtime.provenance()}; median of {rounds}\n")
    print("| Work | Baseline | Per | fsl | Baseline | Ratio | Scores | Of ceiling (GFLOP/s) |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    processes, errors = _new_processes(), {}
    for case in chosen:
        try:
            with tempfile.TemporaryDirectory() as folder:
                _warm_up, *turns = (
                    [
                        process.submit(_once, case.name, Path(folder), side).result()
                        for side, process in enumerate(processes)
                    ]
                    for _ in range(rounds + 1)
                )
        except Exception as error:  # An error can leave CUDA unusable in its process.
            errors[case.name] = repr(error)
            print(f"| {case.name} | failed: {type(error).__name__} |", flush=True)
            for process in processes:
                process.shutdown()
            processes = _new_processes()
            continue
        fast, slow = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
        (_, ours), (_, theirs) = turns[-1]
        share = ""
        if ours.flops:  # On a shared machine the ceiling drifts, so the best one seen counts.
            ceiling = max(ceiling, convolution_ceiling(runtime))
            share = f"{ours.flops / fast / ceiling:.0%} of {ceiling / 1e9:,.0f}"
        cells = [case.name, case.baseline, case.unit, _duration(fast), _duration(slow)]
        cells += [f"{slow / fast:,.1f}x", f"{ours.score:.1f} / {theirs.score:.1f}", share]
        print(f"| {' | '.join(cells)} |", flush=True)
    for process in processes:
        process.shutdown()
    return errors


if __name__ == "__main__":
    every = cases(torch.cuda.is_available()) + wide_cases()
    words = sys.argv[1:]
    matching = [case for case in every if not words or any(word in case.name for word in words)]
    sys.exit("\n".join(f"{name}: {error}" for name, error in report(matching).items()) or 0)
