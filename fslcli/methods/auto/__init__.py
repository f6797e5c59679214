"""`auto`: one linear layer from a backbone's layers, the class names and a pool. Inductive.

Middle layers help on textures, satellite tiles and drawings, and hurt on birds. Names help on food
and not on steel. So the support set decides how far each source is trusted.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fslcli.engine.head import LinearHead, Transform
from fslcli.engine.task import Task
from fslcli.methods.auto import comparison, discriminants
from fslcli.methods.auto.discriminants import Candidates
from fslcli.methods.auto.features import ScaledFeatures
from fslcli.methods.auto.names import with_names
from fslcli.methods.auto.pool import fit_with_pool
from fslcli.settings.auto import AutoSettings

OTHERS_SHARE, OTHERS_SHARES_TRIED = 0.27, (0, 0.6)
"""The part of the usual features' variance that the networks after the first one get."""
ONE_SHOT_MIDDLE_SHARE = 0.02


@dataclass(frozen=True)
class Layout:
    """How many groups of features there are: one for each network, and some of middle layers."""

    networks: int
    middle_groups: int

    def mixture(self, middle: np.ndarray, others: float = OTHERS_SHARE) -> np.ndarray:
        """Each group's share, from those of the middle groups and of the later networks."""
        later = self.networks - 1
        usual = np.array([1 - others, *[others / later] * later]) if later else np.ones(1)
        return np.concatenate([usual * max(0, 1 - middle.sum()), middle])


def fit(task: Task, settings: AutoSettings) -> LinearHead:
    usual, *middle = task.groups or [[task.support.shape[2]]]
    groups, layout = [[length] for length in usual] + middle, Layout(len(usual), len(middle))
    transform = Transform(blocks=tuple(length for group in groups for length in group))
    folds = comparison.choose_folds(task)
    candidates, handicaps = _candidates(task, layout, settings, can_compare=folds is not None)

    weights, biases = [], []
    for episode, support in enumerate(task.support):
        features, held_out = ScaledFeatures(support, task, groups, transform), None
        if folds:
            posterior, inverse_temperatures, held_out = comparison.compare(
                features, task, candidates, handicaps, folds
            )
        else:
            posterior, inverse_temperatures = support.new_ones(1), _one_shot_calibration(features)
        visual = discriminants.average(features, task, candidates, posterior * inverse_temperatures)
        text = visual.times(0)
        if task.names and task.names.logit_scale:
            visual, text = with_names(visual, features, task, task.names[episode], held_out)
        if task.pool is not None:
            pool, shares = features.scaled(task.pool), posterior @ candidates.shares
            with_pool, part = fit_with_pool(features, task, pool, shares, visual.plus(text)(pool))
            visual = with_pool.times(part).plus(visual.times(1 - part))
        head = visual.plus(text)
        weights.append(head.weight * features.scale)
        biases.append(head.bias - weights[-1] @ features.centre)
    return LinearHead(torch.stack(weights), torch.stack(biases), transform)


def _candidates(
    task: Task, layout: Layout, settings: AutoSettings, can_compare: bool
) -> tuple[Candidates, Tensor]:
    """The candidates, and their handicaps in nats. A tie goes to ridge on the usual features."""
    count = layout.middle_groups
    if can_compare:
        mixtures = [layout.mixture(np.zeros(count))]
        mixtures += [
            layout.mixture(share * one) for one in np.eye(count) for share in settings.shares
        ]
        if count > 1:
            mixtures.append(layout.mixture(np.full(count, max(settings.shares) / count)))
        if layout.networks > 1:
            mixtures += [layout.mixture(np.zeros(count), share) for share in OTHERS_SHARES_TRIED]
        heads = [(False, settings.ridge), *((True, shrinkage) for shrinkage in settings.shrinkages)]
    else:
        mixtures = [layout.mixture(np.full(count, ONE_SHOT_MIDDLE_SHARE))]
        # One large class must not fit the classifier to its own spread, so it counts as one image.
        heads = [(False, settings.ridge * len(task.classes) / task.ways)]
    candidates = Candidates.of(task, mixtures, heads)
    middle_share = candidates.shares[:, layout.networks :].sum(1)
    return candidates, 2 * middle_share + candidates.settings.is_discriminant


def _one_shot_calibration(features: ScaledFeatures) -> Tensor:
    """The inverse temperature where nothing can be held out, as fitted on the development sets.

    It rises with the number of classes, and with their distance: 1 - their mean cosine.
    """
    ways, first = len(features.means), slice(features.lengths[0])
    distance = (features.means[:, first] / features.scale[first]).var(0).sum()
    return (10.5 * (ways / 5) ** 0.3 * (distance / 0.65).clamp(0.7, 1.3))[None]
