"""Nearest class mean of centred, normalised features: SimpleShot (Wang et al. 2019). Inductive."""

import torch

from fslcli.engine.head import LinearHead, Transform
from fslcli.engine.task import Task, episodes_in_cache
from fslcli.settings.methods import NcmSettings


def fit(task: Task, settings: NcmSettings) -> LinearHead:
    transform = Transform(centre=task.base.mean if task.base and settings.centre else None)
    means = torch.cat(
        [
            task.class_means(transform(part))
            for part in task.support.split(episodes_in_cache(task.support))
        ]
    )
    # -|z - m|^2 / 2, less the term that all classes share.
    return LinearHead(means, -means.square().sum(2) / 2, transform)
