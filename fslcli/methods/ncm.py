"""Nearest class mean of centred, normalised features: SimpleShot (Wang et al. 2019). Inductive."""

import torch

from fslcli.methods.task import Head, Task, Transform, cached_episodes
from fslcli.settings.methods import NcmSettings


def fit(task: Task, settings: NcmSettings) -> Head:
    transform = Transform(centre=task.base.mean if task.base and settings.centre else None)
    means = torch.cat([task.class_means(transform(part)) for part in task.support.split(cached_episodes(task.support))])
    # -|z - m|^2 / 2, less the term that all classes share.
    return Head(means, -means.square().sum(2) / 2, transform)
