"""BD-CSPN (Liu et al. 2020): class means that are corrected with the queries. Transductive."""

import torch
from torch import Tensor

from fslcli.engine.head import Transform, l2_normalize
from fslcli.engine.task import Task
from fslcli.engine.transductive import QueryScores
from fslcli.settings.baselines import BdcspnSettings


def fit(task: Task, settings: BdcspnSettings) -> QueryScores:
    prototypes, query = rectify(task, settings.centre)
    return QueryScores(
        query @ l2_normalize(prototypes).mT / query.norm(dim=2, keepdim=True).clamp(min=1e-12)
    )


def rectify(task: Task, centre: bool) -> tuple[Tensor, Tensor]:
    """The prototypes [episode, class, feature], and the queries shifted to the support set's mean.

    Each query joins its nearest class. A class's prototype is then the mean of its members,
    weighted by the exponential of their cosine with the plain class mean.
    """
    assert task.query is not None
    transform = Transform(centre=task.base.mean if task.base and centre else None)
    support, query = transform(task.support), transform(task.query)
    query += support.mean(1, keepdim=True) - query.mean(1, keepdim=True)
    directions = l2_normalize(task.class_means(support))
    support_weights = (support @ directions.mT).exp() * task.one_hot
    cosines = query @ directions.mT / query.norm(dim=2, keepdim=True).clamp(min=1e-12)
    best = cosines.max(2, keepdim=True)
    query_weights = torch.zeros_like(cosines).scatter_(2, best.indices, best.values.exp())
    totals = support_weights.sum(1) + query_weights.sum(1)
    return torch.baddbmm(support_weights.mT @ support, query_weights.mT, query) / totals[
        ..., None
    ], query
