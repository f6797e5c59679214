"""Logistic regression on normalised features, as in RFS (Tian et al. 2020). Inductive."""

from fslcli.engine.head import LinearHead, Transform, fit_logistic, l2_normalize
from fslcli.engine.task import Task
from fslcli.settings.methods import LogisticSettings


def fit(task: Task, settings: LogisticSettings) -> LinearHead:
    features = l2_normalize(task.support)
    return fit_logistic(features, task.one_hot, Transform(), settings.l2, settings.firth)
