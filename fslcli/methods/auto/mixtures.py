"""The mixtures of networks and middle layers that `auto` tries, and how likely each is."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fslcli.engine.split import LayerGroups
from fslcli.engine.task import Task
from fslcli.methods.auto.discriminants import Candidates
from fslcli.settings.auto import AutoSettings


class Prior(NamedTuple):
    others: float
    """The part of the usual features' variance that the networks after the first one get."""
    middle: float
    """The share of each group of middle layers in the first mixture."""
    handicap: float
    """In nats, for a candidate that has middle layers alone."""


OBJECTS, TEXTURES = Prior(0.08, 0.0, 3.0), Prior(0.4, 0.12, 1.0)
OBJECT_COSINE, TEXTURE_COSINE = 0.45, 0.8
OTHERS_TRIED = (0, 0.6)
MAX_SAMPLED_ROWS = 200


class Mixtures:
    def __init__(
        self, task: Task, groups: LayerGroups, settings: AutoSettings, can_compare: bool
    ) -> None:
        """Without `can_compare`, there is a single candidate."""
        self.groups, self.networks = groups, len(groups[0])
        heads = [(False, settings.ridge), *((True, shrinkage) for shrinkage in settings.shrinkages)]
        if not can_compare:
            # One large class must not fit the classifier to its own spread: it counts as one image.
            heads = [(False, settings.ridge * len(task.classes) / task.ways)]
        self.for_objects, self.for_textures = (
            Candidates.of(task, self._shares(prior, settings)[: None if can_compare else 1], heads)
            for prior in (OBJECTS, TEXTURES)
        )

    def _shares(self, prior: Prior, settings: AutoSettings) -> list[np.ndarray]:
        count, later = len(self.groups) - 1, self.networks - 1

        def mixture(middle: np.ndarray, others: float = prior.others) -> np.ndarray:
            usual = np.array([1 - others, *[others / later] * later]) if later else np.ones(1)
            return np.concatenate([usual * max(0, 1 - middle.sum()), middle])

        mixtures = [mixture(np.full(count, prior.middle))]
        mixtures += [mixture(share * one) for one in np.eye(count) for share in settings.shares]
        if count > 1:
            mixtures.append(mixture(np.full(count, max(settings.shares) / count)))
        if later:
            mixtures += [mixture(np.zeros(count), others) for others in OTHERS_TRIED]
        return mixtures

    def candidates(self, support: Tensor) -> tuple[Candidates, Tensor]:
        """For one episode's `support`, the candidates and their handicaps in nats."""
        texture = self._likeness_to_texture(support)
        shares = torch.lerp(self.for_objects.shares, self.for_textures.shares, texture)
        settings = self.for_objects.settings
        handicap = OBJECTS.handicap + texture * (TEXTURES.handicap - OBJECTS.handicap)
        handicaps = handicap * shares[:, self.networks :].sum(1) + settings.is_discriminant
        return Candidates(shares, settings), handicaps

    def _likeness_to_texture(self, support: Tensor) -> Tensor:
        """From 0 to 1: how close the usual features are to the last layer's mean over the image.

        They are far apart for an object before a background. Middle layers, which average over the
        image, then describe the background. It is a half where the two cannot be compared.
        """
        length = self.groups[0][0]
        if len(self.groups) < 2 or self.groups[1][-2:] != [length, length]:
            return support.new_full((), 0.5)
        start = sum(self.groups[0]) + sum(self.groups[1][:-2])
        sample = support[:: -(-len(support) // MAX_SAMPLED_ROWS)]
        cosine = F.cosine_similarity(sample[:, :length], sample[:, start : start + length]).mean()
        return ((cosine - OBJECT_COSINE) / (TEXTURE_COSINE - OBJECT_COSINE)).clamp(0, 1) ** 2
