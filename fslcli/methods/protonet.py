"""The rule of Prototypical Networks (Snell et al. 2017): the nearest class mean. Inductive.

Unlike `ncm`, it neither centres nor normalises the features.
"""

from fslcli.engine.head import LinearHead, Transform
from fslcli.engine.task import Task
from fslcli.settings.methods import MethodSettings


def fit(task: Task, settings: MethodSettings) -> LinearHead:
    means = task.class_means(task.support)
    # -|z - m|^2 / 2, without the term that all classes share.
    return LinearHead(means, -means.square().sum(2) / 2, Transform(normalise=False))
