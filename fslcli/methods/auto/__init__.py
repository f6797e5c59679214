"""`auto`: one linear layer from a backbone's layers, the class names and a pool. Inductive.

Middle layers help on textures, satellite tiles and drawings, and hurt on birds. Names help on food
and not on steel. So the support set decides how far each source is trusted.
"""

import torch
from torch import Tensor

from fslcli.engine.head import LinearHead, Transform
from fslcli.engine.task import Task
from fslcli.methods.auto import comparison, discriminants
from fslcli.methods.auto.features import ScaledFeatures
from fslcli.methods.auto.mixtures import Mixtures
from fslcli.methods.auto.names import with_names
from fslcli.methods.auto.pool import with_pool
from fslcli.settings.auto import AutoSettings


def fit(task: Task, settings: AutoSettings) -> LinearHead:
    usual, *middle = task.groups or [[task.support.shape[2]]]
    groups = [[length] for length in usual] + middle  # Each network is a group of its own.
    transform = Transform(blocks=tuple(length for group in groups for length in group))
    folds = comparison.choose_folds(task)
    mixtures = Mixtures(task, [usual, *middle], settings, can_compare=folds is not None)

    weights, biases = [], []
    for episode, support in enumerate(task.support):
        features, held_out = ScaledFeatures(support, task, groups, transform), None
        candidates, handicaps = mixtures.candidates(support)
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
            visual = with_pool(visual, text, features, task, posterior @ candidates.shares)
        head = visual.plus(text)
        weights.append(head.weight * features.scale)
        biases.append(head.bias - weights[-1] @ features.centre)
    return LinearHead(torch.stack(weights), torch.stack(biases), transform)


def _one_shot_calibration(features: ScaledFeatures) -> Tensor:
    """The inverse temperature where nothing can be held out, as fitted on the development sets.

    It rises with the number of classes, and with their distance: 1 - their mean cosine.
    """
    ways, first = len(features.means), slice(features.lengths[0])
    distance = (features.means[:, first] / features.scale[first]).var(0).sum()
    return (10.5 * (ways / 5) ** 0.3 * (distance / 0.65).clamp(0.7, 1.3))[None]
