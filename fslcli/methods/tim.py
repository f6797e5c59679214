"""TIM-GD (Boudiaf et al. 2020): raise the mutual information of the queries and their predictions. Transductive."""

import torch
from torch import Tensor
from torch.optim.adam import adam

from fslcli.engine.head import LinearHead, l2_normalize
from fslcli.engine.task import Task, episodes_in_cache
from fslcli.settings.methods import TimSettings


def fit(task: Task, settings: TimSettings) -> LinearHead:
    assert task.query is not None
    support = l2_normalize(task.support)
    samples, prototypes = (
        torch.cat([support, l2_normalize(task.query)], dim=1),
        task.class_means(support),
    )
    block = episodes_in_cache(samples, 2**22)
    for some_samples, some_prototypes in zip(
        samples.split(block), prototypes.split(block), strict=True
    ):
        _descend(some_prototypes, some_samples, task.one_hot.T, settings)
    return LinearHead(
        settings.temperature * prototypes, -settings.temperature * prototypes.square().sum(2) / 2
    )


def _descend(prototypes: Tensor, samples: Tensor, one_hot: Tensor, settings: TimSettings) -> None:
    """Adam with hand-written gradients, in place. Logits are [episode, class, sample], with the support first."""
    shots = one_hot.shape[1]
    queries = samples.shape[1] - shots
    first, second, steps = (
        torch.zeros_like(prototypes),
        torch.zeros_like(prototypes),
        prototypes.new_zeros(()),
    )
    for _ in range(settings.steps):
        halved = torch.linalg.vecdot(prototypes, prototypes)[..., None]
        scores = torch.baddbmm(
            halved,
            prototypes,
            samples.mT,
            beta=-settings.temperature / 2,
            alpha=settings.temperature,
        )
        errors = scores.softmax(1)
        query = errors[..., shots:]
        marginal = query.mean(2, keepdim=True).add_(1e-12).log_()
        pull = (settings.marginal_weight * marginal).sub(
            (query + 1e-12).log_(), alpha=settings.conditional_weight
        )
        query *= pull.sub_((query * pull).sum(1, keepdim=True)).div_(queries)
        errors[..., :shots].sub_(one_hot).mul_(settings.support_weight / shots)
        gradient = (errors.sum(2, keepdim=True) * prototypes).baddbmm_(
            errors, samples, beta=-settings.temperature, alpha=settings.temperature
        )
        # fmt: off
        adam([prototypes], [gradient], [first], [second], [], [steps], fused=True, amsgrad=False, beta1=0.9,
             beta2=0.999, lr=settings.lr, weight_decay=0.0, eps=1e-8, maximize=False)
        # fmt: on
