"""PT-MAP (Hu et al. 2021): class centres that are moved by optimal transport. Transductive.

It assumes that every class has equally many queries, and loses its lead when they do not.
"""

import torch
from torch import Tensor

from fslcli.engine.head import Transform, l2_normalize
from fslcli.engine.task import Task
from fslcli.engine.transductive import QueryScores
from fslcli.settings.baselines import PtMapSettings


def preprocess(features: Tensor, power: float) -> Tensor:
    """The signed power, normalised, then centred on the set's own mean and normalised again."""
    features = Transform(power=power)(features)
    return l2_normalize(features.sub_(features.mean(1, keepdim=True)))


def fit(task: Task, settings: PtMapSettings) -> QueryScores:
    assert task.query is not None
    support, query = (
        preprocess(task.support, settings.power),
        preprocess(task.query, settings.power),
    )
    centres = task.class_means(support)
    support_sums, support_counts = task.one_hot.T @ support, task.one_hot.sum(0)[:, None]
    class_scaling = torch.ones_like(centres[..., :1])
    for _ in range(settings.steps):
        plan, class_scaling = _transport(centres, query, class_scaling, settings)
        means = torch.baddbmm(support_sums, plan, query).div_(
            support_counts + plan.sum(2, keepdim=True)
        )
        centres.lerp_(means, settings.lr)
    return QueryScores(_transport(centres, query, class_scaling, settings)[0].mT)


def _transport(
    centres: Tensor, query: Tensor, class_scaling: Tensor, settings: PtMapSettings
) -> tuple[Tensor, Tensor]:
    """The plan [episode, class, query] that gives each class an equal share of the queries.

    Sinkhorn's algorithm scales the rows and the columns of exp(-lambda x squared distance) in turn.
    """
    factor, squared_norms = settings.inverse_temperature, centres.square().sum(2, keepdim=True)
    kernel = torch.baddbmm(
        squared_norms, centres, query.mT, beta=-factor, alpha=2 * factor
    ).softmax(1)
    per_class = query.shape[1] / centres.shape[1]
    for _ in range(settings.sinkhorn_steps):
        query_scaling = (kernel * class_scaling).sum(1, keepdim=True).add_(1e-30).reciprocal_()
        class_scaling = per_class / (kernel * query_scaling).sum(2, keepdim=True).add_(1e-30)
    return kernel.mul_(class_scaling).mul_(query_scaling), class_scaling
