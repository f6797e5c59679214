"""LaplacianShot (Ziko et al. 2020): nearby queries should get the same label. Transductive.

It starts from BD-CSPN's prototypes. With d the squared distances to them and W the graph of nearest
queries, it repeats Y = softmax(-d + lambda W Y).
"""

import torch

from fslcli.engine.task import Task
from fslcli.engine.transductive import QueryScores
from fslcli.methods.bdcspn import rectify
from fslcli.settings.baselines import LaplacianShotSettings


def fit(task: Task, settings: LaplacianShotSettings) -> QueryScores:
    prototypes, query = rectify(task, settings.centre)
    # Terms that are the same along a row change neither its softmax nor its nearest neighbours.
    closeness = torch.baddbmm(
        prototypes.square().sum(2)[..., None], prototypes, query.mT, beta=-1, alpha=2
    )
    between = query @ query.mT
    between -= between.diagonal(dim1=1, dim2=2)[:, None] / 2
    between.diagonal(dim1=1, dim2=2).fill_(-torch.inf)
    nearest = between.topk(min(settings.neighbours, query.shape[1] - 1), sorted=False).indices
    graph = between.zero_().scatter_(2, nearest, settings.weight)

    logits = closeness  # [episode, class, query]
    for _ in range(settings.steps):
        logits = torch.baddbmm(closeness, logits.softmax(1), graph.mT)
    return QueryScores(logits.mT)
