"""PT-MAP (Hu et al. 2021): class centres that are moved by optimal transport. Transductive.

It assumes that every class has equally many queries, and loses its lead when they do not.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fslcli.engine.head import Transform, l2_normalize
from fslcli.engine.samples import Samples
from fslcli.engine.task import Task, episodes_in_cache
from fslcli.settings.baselines import PtMapSettings
from fslcli.solvers.products import multiplier
from fslcli.solvers.span import Span


@dataclass(frozen=True)
class PtMap:
    task: Task
    settings: PtMapSettings

    def scores(self, queries: Samples) -> Tensor:
        task, transform = self.task, Transform(power=self.settings.power)
        # A centre stays in the span of the class means and the queries, so the steps can work on
        # their coordinates in it, which are usually far shorter than the features.
        blocks = []
        for episodes, query in queries.blocks(transform):
            means = task.class_means(_centred(transform(task.support[episodes])))
            blocks.append(Span(torch.cat([means, _centred(query)], dim=1)).coordinates)
        coordinates, shots = torch.cat(blocks), task.one_hot.sum(0)
        parts = coordinates.split(episodes_in_cache(coordinates, 2**20))
        return torch.cat([_assign(part, shots, self.settings) for part in parts])


def fit(task: Task, settings: PtMapSettings) -> PtMap:
    return PtMap(task, settings)


def _centred(features: Tensor) -> Tensor:
    """Centred on each episode's own mean, and normalised again. It overwrites `features`."""
    return l2_normalize(features.sub_(features.mean(1, keepdim=True)))


def _assign(vectors: Tensor, shots: Tensor, settings: PtMapSettings) -> Tensor:
    """The last plan [episode, query, class]. `vectors` holds the class means, then the queries."""
    ways, shots = len(shots), shots[:, None, None]
    centres, query = vectors[:, :ways].transpose(0, 1).contiguous(), vectors[:, ways:]
    query_products, weighted_sums = multiplier(query.mT, ways), multiplier(query, ways)
    support_sums, class_scaling = shots * centres, centres.new_ones(ways, 1, len(vectors))

    def transport() -> Tensor:
        """The plan [class, episode, query] that gives each class an equal share of the queries."""
        closeness = query_products(centres).sub_(centres.square().sum(2, keepdim=True), alpha=0.5)
        kernel = closeness.mul_(2 * settings.inverse_temperature).softmax(0)
        return _sinkhorn(kernel.mT.contiguous(), class_scaling, settings.sinkhorn_steps).mT

    for _ in range(settings.steps):
        plan = transport().contiguous()
        means = weighted_sums(plan).add_(support_sums).div_(shots + plan.sum(2, keepdim=True))
        centres.lerp_(means, settings.lr)
    return transport().permute(1, 2, 0)


def _sinkhorn(kernel: Tensor, class_scaling: Tensor, steps: int) -> Tensor:
    """Scale the queries and the classes of `kernel` [class, query, episode] in turn, in place.

    It starts from `class_scaling` [class, 1, episode], and updates that too. With the episodes
    last, both sums are vectorised.
    """
    per_class = kernel.shape[1] / len(kernel)
    for _ in range(steps):
        query_scaling = (kernel * class_scaling).sum(0).add_(1e-30).reciprocal_()
        torch.sum(kernel * query_scaling, 1, keepdim=True, out=class_scaling)
        class_scaling.add_(1e-30).reciprocal_().mul_(per_class)
    return kernel.mul_(class_scaling).mul_(query_scaling)
