"""TIM-GD (Boudiaf et al. 2020) and alpha-TIM (Veilleux et al. 2021). Transductive.

They move the class prototypes to raise the mutual information of the queries and their predictions.
alpha-TIM measures it with Tsallis entropies, which push less towards classes of equal size.
"""

import torch
from torch import Tensor
from torch.optim.adam import adam

from fslcli.engine.head import LinearHead, l2_normalize
from fslcli.engine.task import Task, episodes_in_cache
from fslcli.settings.baselines import AlphaTimSettings
from fslcli.settings.methods import TimSettings
from fslcli.solvers.products import multiplier


def fit(task: Task, settings: TimSettings) -> LinearHead:
    assert task.query is not None
    support = l2_normalize(task.support)
    samples = torch.cat([support, l2_normalize(task.query)], dim=1)
    block = episodes_in_cache(samples, 2**21)
    parts = zip(task.class_means(support).split(block), samples.split(block), strict=True)
    prototypes = torch.cat([_descend(*part, task.one_hot, settings) for part in parts])
    weight = settings.temperature * prototypes
    return LinearHead(weight, -(weight * prototypes).sum(2) / 2)


def _entropy_slope(p: Tensor, settings: TimSettings) -> Tensor:
    """-dH/dp, up to a constant, which the softmax cancels."""
    if isinstance(settings, AlphaTimSettings):
        # H(p) = (1 - sum p^alpha) / (alpha - 1).
        alpha = settings.alpha
        return (p + 1e-12).pow_(alpha - 1).mul_(alpha / (alpha - 1))
    return (p + 1e-12).log_()


def _descend(means: Tensor, samples: Tensor, one_hot: Tensor, settings: TimSettings) -> Tensor:
    """Adam with hand-derived gradients, from `means` [episode, class, feature] to the prototypes.

    `samples` [episode, sample, feature] holds the S support samples, then the Q queries. With
    logits z = T (w . x - |w|^2 / 2), p = softmax(z), and m the queries' mean p, the loss is

        L = a CE(support) - b H(m) + c mean H(p),

    where a, b and c are the support, marginal and conditional weights. Then

        dL/dz = a (p - y) / S           for a support sample,
        dL/dz = p (u - p . u) / Q       for a query, where u = c dH/dp - b dH/dm,
        dL/dw = T sum over the samples of dL/dz (x - w).
    """
    (support_count, ways), temperature = one_hot.shape, settings.temperature
    query_count, targets = samples.shape[1] - support_count, one_hot.T[:, None]
    scaled = temperature * samples
    sample_products, weighted_sums = multiplier(scaled.mT, ways), multiplier(scaled, ways)
    prototypes = means.transpose(0, 1).contiguous()  # From here on, the class comes first.
    first_moment, second_moment = torch.zeros_like(prototypes), torch.zeros_like(prototypes)
    steps = prototypes.new_zeros(())
    for _ in range(settings.steps):
        norms = torch.linalg.vector_norm(prototypes, dim=2, keepdim=True)
        logits = sample_products(prototypes).sub_(norms.square_(), alpha=temperature / 2)
        errors = logits.softmax(0)  # [class, episode, sample]. It starts as p and becomes dL/dz.
        query = errors[..., support_count:]
        marginal_slope = _entropy_slope(query.mean(2, keepdim=True), settings)
        u = (settings.marginal_weight * marginal_slope).sub(
            _entropy_slope(query, settings), alpha=settings.conditional_weight
        )
        query *= u.sub_((query * u).sum(0)).div_(query_count)
        errors[..., :support_count].sub_(targets).mul_(settings.support_weight / support_count)
        gradient = weighted_sums(errors)
        gradient.addcmul_(errors.sum(2, keepdim=True), prototypes, value=-temperature)
        # fmt: off
        adam([prototypes], [gradient], [first_moment], [second_moment], [], [steps], fused=True,
             amsgrad=False, beta1=0.9, beta2=0.999, lr=settings.lr, weight_decay=0.0, eps=1e-8,
             maximize=False)
        # fmt: on
    return prototypes.transpose(0, 1)
