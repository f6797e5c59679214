"""Logistic regression on normalised features, as in RFS (Tian et al. 2020). Inductive."""

import torch

from fslcli.engine.head import LinearHead, l2_normalize
from fslcli.engine.task import Task, episodes_in_cache
from fslcli.settings.methods import LogisticSettings
from fslcli.solvers.logistic import logistic_regression


def fit(task: Task, settings: LogisticSettings) -> LinearHead:
    fits = [
        logistic_regression(l2_normalize(part), task.one_hot, settings.l2, settings.firth)
        for part in task.support.split(episodes_in_cache(task.support, 2**22))
    ]
    weights, biases = zip(*fits, strict=True)
    return LinearHead(torch.cat(weights), torch.cat(biases))
