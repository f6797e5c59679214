"""Scoring a backbone on validation episodes while it is being pretrained."""

import numpy as np
import torch

from fslcli.data.sampling.episodes import Sampler
from fslcli.data.sampling.rng import EpisodeRng
from fslcli.data.sampling.shares import ranks_in_class
from fslcli.engine.task import Task
from fslcli.methods import ncm
from fslcli.models.encoder import Encoder
from fslcli.settings.episodes import EpisodeSettings
from fslcli.settings.methods import NcmSettings

IMAGES_PER_CLASS, MAX_CLASSES = 50, 100


class Validation:
    """The accuracy of `ncm` at 1 and 5 shots, on a fixed part of the validation split."""

    def __init__(
        self, images: np.ndarray, labels: np.ndarray, names: list[str], episodes: int
    ) -> None:
        rows = np.flatnonzero((ranks_in_class(labels) < IMAGES_PER_CLASS) & (labels < MAX_CLASSES))
        self.images, self.labels = torch.from_numpy(images[rows]), labels[rows]
        self.numbers = range(episodes)
        sizes = np.bincount(self.labels)
        self.samplers = []
        for shot in (1, 5):
            if shot < sizes.min() and len(sizes) > 1:
                shape = EpisodeSettings(
                    way=min(5, len(sizes)), shot=shot, queries=min(15, sizes.min() - shot)
                )
                self.samplers.append(Sampler(self.labels, names, shape))

    def __call__(self, encoder: Encoder) -> dict[str, float]:
        features, scores = encoder.embed(self.images).cpu(), {}
        for sampler in self.samplers:
            episodes = sampler.draw(self.numbers)
            task = Task(
                features[episodes.support], sampler.support_classes, EpisodeRng(0, self.numbers)
            )
            chosen = ncm.fit(task, NcmSettings())(features[episodes.query]).argmax(2).numpy()
            correct = (
                np.take_along_axis(episodes.classes, chosen, axis=1) == self.labels[episodes.query]
            )
            scores[f"val_{sampler.settings.shot}shot"] = float(100 * correct.mean())
        return scores
