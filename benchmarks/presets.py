"""Times an episode under `--preset fast` beside `--preset paper`: python -m benchmarks.presets

The networks have their full width, at 32 px. A few steps of each loop are timed and scaled.
The rest is timed whole.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from fslcli.engine import teacher
from fslcli.engine.fine_tuning import FineTuner
from fslcli.methods import METHODS
from fslcli.models.encoder import Encoder
from fslcli.runtime.device import choose_runtime
from fslcli.runtime.memory import keep_freed_memory
from fslcli.settings.base import values_of
from tests.synthetic import image_task, method_settings, random_encoder, random_images

ROUNDS, QUERIES = 3, 75
SHAPES = [("lpftfb", "wrn28", 1), ("labelhalluc", "resnet12", 5), ("felmi", "resnet12", 5)]


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    work().cpu()
    return time.perf_counter() - start


def episode_seconds(method: str, encoder: Encoder, shot: int, preset: str) -> float:
    settings = partial(method_settings, method, 5, shot, 32, preset)
    task, whole, needs_teacher = (
        image_task(encoder, 5, shot, 130),
        settings(),
        METHODS[method].needs_teacher,
    )
    key = "student.steps" if needs_teacher else "ft.epochs"
    timed = 4 if needs_teacher and preset == "fast" else 1

    def fitting(length: int) -> float:
        tuner = FineTuner(METHODS[method].load(), encoder, 5, settings(**{key: length}))
        return _seconds(lambda: tuner.fit(task).weight)

    around = fitting(0)
    seconds = around + (fitting(timed) - around) * values_of(whole)[key] / timed
    if needs_teacher:
        seconds += _seconds(lambda: teacher.train(encoder, task, whole).weight)
    return seconds + _seconds(lambda: encoder.embed(torch.from_numpy(random_images(QUERIES, 32))))


def main() -> None:
    keep_freed_memory()
    print("| Method | Backbone | Shots | paper | fast | Ratio |\n|---|---|--:|--:|--:|--:|")
    for method, name, shot in SHAPES:
        encoder = random_encoder(choose_runtime(), name=name, size=32)
        turns = [
            [episode_seconds(method, encoder, shot, preset) for preset in ("paper", "fast")]
            for _ in range(ROUNDS)
        ]
        paper, fast = map(statistics.median, zip(*turns, strict=True))
        print(
            f"| {method} | {name} | {shot} | {paper:.1f} s | {fast:.1f} s | {paper / fast:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
