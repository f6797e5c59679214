"""Counts an episode's kernel launches and synchronisations: python -m benchmarks.launches

It runs the CUDA code on the tests' mock GPU, so it needs no GPU and says nothing of time.
"""

import numpy as np
import torch

from fslcli.engine.evaluation import PROBE_BLOCK_EPISODES, Evaluation
from fslcli.engine.learner import Learner
from fslcli.engine.split import Split, SplitImages
from fslcli.engine.task_builder import TaskBuilder
from fslcli.methods import METHODS
from fslcli.runtime.device import Runtime
from tests.mock_gpu import CUDA, MockGpu
from tests.synthetic import method_settings, random_encoder, random_images


def _split(classes: int, count: int, dimension: int) -> Split:
    random, labels = np.random.default_rng(classes), np.arange(classes).repeat(count)
    centres = 0.45 * random.standard_normal((classes, dimension), "f4")
    features = np.abs(centres[labels] + random.standard_normal((len(labels), dimension), "f4"))
    images = SplitImages(random_images(len(labels), 16))
    return Split(features, labels, list(map(str, range(classes))), images)


def count(
    method: str, shot: int, episodes: int, width: float = 8.0, **changes: object
) -> tuple[float, float]:
    """Launches and synchronisations an episode, when `episodes` are fitted together.

    A fine-tuning method takes no steps here, which leaves its probe. Features have 64 x `width`
    values.
    """
    if METHODS[method].fine_tunes:
        changes = {"ft.epochs": 0} | changes
    settings = method_settings(method, 5, shot, 16, **changes)
    with MockGpu() as gpu, torch.no_grad():
        encoder = random_encoder(Runtime(CUDA), name="conv4", width=width, size=16)
        splits = _split(20, 30, encoder.dimension), _split(16, 200, encoder.dimension)
        learner = Learner(METHODS[method], settings, lambda: encoder)
        evaluation = Evaluation(learner, TaskBuilder(*splits, 0, CUDA))
        for index in range(16):  # A run computes these once.
            evaluation.tasks.base.covariance_factor(index)
        launches, syncs = gpu.launches, gpu.syncs
        if not METHODS[method].fine_tunes:
            learner.fit(evaluation.draw(range(episodes))[1])
        elif episodes == 1:
            learner.fit(evaluation.draw(range(1))[1])
        else:
            for number in range(episodes):
                evaluation.fit(evaluation.draw(range(number, number + 1))[1], lambda done: None)
        return (gpu.launches - launches) / episodes, (gpu.syncs - syncs) / episodes


def main() -> None:
    together = PROBE_BLOCK_EPISODES
    print(
        f"| Method | Launches alone | Among {together} | Ratio | Syncs alone | Among {together} |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for method in ("lpftfb", "dc"):
        for shot in (1, 5):
            (alone, alone_syncs), (among, syncs) = (count(method, shot, n) for n in (1, together))
            cells = f"{alone:,.0f} | {among:,.0f} | {alone / among:.1f}x"
            print(f"| `{method}`, {shot}-shot | {cells} | {alone_syncs:.0f} | {syncs:.1f} |")


if __name__ == "__main__":
    main()
