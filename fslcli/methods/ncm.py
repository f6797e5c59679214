"""Nearest class mean of centred, normalised features: SimpleShot (Wang et al. 2019). Inductive."""

import torch

from fslcli.engine.head import LinearHead, Transform, inverse_norms, nearest_mean_head
from fslcli.engine.task import Task, episodes_in_cache
from fslcli.settings.methods import NcmSettings
from fslcli.solvers.products import class_sums


def fit(task: Task, settings: NcmSettings) -> LinearHead:
    centre = task.base.mean if task.base and settings.centre else None
    classes = task.tensor(task.classes)
    sizes, means = task.one_hot.sum(0)[classes], []
    for part in task.support.split(episodes_in_cache(task.support)):
        centred = part if centre is None else part - centre
        # As weights of the sums, the norms take no pass of their own over the features.
        weights = inverse_norms(centred)[..., 0] / sizes
        means.append(class_sums(centred, weights, classes, task.ways))
    return nearest_mean_head(torch.cat(means), Transform(centre))
