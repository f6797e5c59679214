"""Tip-Adapter (Zhang et al. 2022), without training: class names, plus votes of the support images.

Inductive. With f a query's CLIP features, T the names' embeddings, and F and L the support set's
features and one-hot labels:

    logits = logit_scale f T^T + alpha exp(-beta (1 - f F^T)) L
"""

from dataclasses import dataclass

from torch import Tensor

from fslcli.engine.head import l2_normalize
from fslcli.engine.samples import Samples
from fslcli.engine.task import Task
from fslcli.settings.auto import TipAdapterSettings


@dataclass(frozen=True)
class Cache:
    task: Task
    settings: TipAdapterSettings

    def scores(self, queries: Samples) -> Tensor:
        names = self.task.required_names()
        query = l2_normalize(queries.features[..., names.columns])
        keys = l2_normalize(self.task.support[..., names.columns])
        votes = (self.settings.beta * (query @ keys.mT - 1)).exp() @ self.task.one_hot
        return names.logit_scale * query @ names.embeddings.mT + self.settings.alpha * votes


def fit(task: Task, settings: TipAdapterSettings) -> Cache:
    return Cache(task, settings)
