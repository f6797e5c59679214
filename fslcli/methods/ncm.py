"""Nearest class mean of centred, normalised features: SimpleShot (Wang et al. 2019). Inductive."""

from fslcli.methods.task import Head, Task, Transform
from fslcli.settings.methods import NcmSettings


def fit(task: Task, settings: NcmSettings) -> Head:
    transform = Transform(centre=task.base.mean if task.base and settings.centre else None)
    means = task.class_means(transform(task.support))
    # -|z - m|^2 / 2, less the term that all classes share.
    return Head(means, -means.square().sum(2) / 2, transform)
