"""Counts an episode's kernel launches on the mock GPU."""

import numpy as np
import torch

from fslcli.engine.evaluation import Evaluation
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


def count(method: str, shot: int, episodes: int, width: float = 8.0, **changes: object) -> float:
    """Launches an episode, when `episodes` are fitted together.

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
        launches = gpu.launches
        if not METHODS[method].fine_tunes:
            learner.fit(evaluation.draw(range(episodes))[1])
        else:
            for number in range(episodes):
                evaluation.fit(evaluation.draw(range(number, number + 1))[1], lambda done: None)
        return (gpu.launches - launches) / episodes
