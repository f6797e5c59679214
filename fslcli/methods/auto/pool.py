"""Learning from unlabelled images: label propagation, then ridge regression on the soft labels.

Nothing here assumes that the pool is balanced, or that all of it belongs to the classes.
"""

import numpy as np
import torch
from torch import Tensor

from fslcli.engine.task import Task
from fslcli.methods.auto.features import Linear, ScaledFeatures, first_rows
from fslcli.solvers.discriminant import ROUNDING, factorise, solve

NEIGHBOURS, SPREAD = 5, 0.85
"""Each image is linked to this many others, and passes this share of its labels on to them."""
GRAPH_WEIGHT, CLASSIFIER_WEIGHT = 0.5, 0.8
"""The exponents of the two opinions whose product is a pool image's soft label."""
LABELLED_WORTH = 2
"""In the final blend, a labelled image counts for this many confident pool images."""
RIDGE, MAX_LABELLED_ROWS = 0.3, 1000


def with_pool(
    visual: Linear, text: Linear, features: ScaledFeatures, task: Task, shares: Tensor
) -> Linear:
    """`visual`, blended with a classifier of the support set and the pool.

    `text` helps to label the pool, and `shares` [group] mixes the features.
    """
    assert task.pool is not None
    pool = features.scaled(task.pool)
    rows = first_rows(task.classes, np.arange(task.ways), max(1, MAX_LABELLED_ROWS // task.ways))
    mixture = shares.sqrt()[features.group_of_column]
    images = torch.cat([features[task.tensor(rows)], pool]).mul_(mixture)
    one_hot = task.tensor(np.equal.outer(task.classes[rows], np.arange(task.ways)).astype(float))
    kernel = images @ images.T

    received = _propagate(kernel, one_hot)[len(rows) :]
    opinions = GRAPH_WEIGHT * (received + 1e-7).log() + CLASSIFIER_WEIGHT * visual.plus(text)(pool)
    soft_labels = opinions.softmax(1)
    # Strangers form clusters of their own, which little of any label reaches.
    reach = received.sum(1)
    weights = (reach / reach.quantile(0.5).clamp(min=1e-9)).clamp(max=1) * soft_labels.amax(1)

    targets = torch.cat([one_hot, soft_labels])
    coefficients, bias = _ridge(kernel, targets, torch.cat([one_hot.sum(1), weights]))
    head = Linear(coefficients.T @ images * mixture, bias)
    # `visual` is calibrated, so the new logits are given the same spread.
    scale = visual(pool).std(1).mean() / head(pool).std(1).mean().clamp(min=1e-12)
    part = weights.sum() / (weights.sum() + LABELLED_WORTH * len(task.classes))
    return head.times(part * scale).plus(visual.times(1 - part))


def _centred(kernel: Tensor, weights: Tensor) -> Tensor:
    """The kernel of the images less their mean under `weights`, which sum to 1."""
    with_mean = kernel @ weights
    return kernel - with_mean - with_mean[:, None] + weights @ with_mean


def _propagate(kernel: Tensor, one_hot: Tensor) -> Tensor:
    """[image, class]: Zhou et al.'s (2004) label spreading, with the same total for each class."""
    count = len(kernel)
    cosines = _centred(kernel, kernel.new_full((count,), 1 / count))
    inverse_norms = cosines.diagonal().clamp(min=1e-12).rsqrt()
    cosines.mul_(inverse_norms).mul_(inverse_norms[:, None]).fill_diagonal_(-1)
    nearest = cosines.topk(min(NEIGHBOURS, count - 1))
    links = torch.zeros_like(kernel).scatter_(1, nearest.indices, nearest.values.clamp(min=0) ** 3)
    links = (links + links.T) / 2
    scale = (links.sum(1) + 1e-4).rsqrt()
    factor = factorise(links.mul_(scale).mul_(-SPREAD * scale[:, None]), links.new_ones(()))
    seeds = torch.cat([one_hot, one_hot.new_zeros(count - len(one_hot), one_hot.shape[1])])
    received = solve(factor, seeds).clamp(min=0)
    return received / received.sum(0)


def _ridge(kernel: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Coefficients [image, class] and biases of a weighted ridge fit. Classes count alike."""
    class_weights = weights @ targets
    weights = weights * (targets @ (class_weights.mean() / class_weights))
    averaging, roots = weights / weights.sum(), weights.sqrt()[:, None]
    system = _centred(kernel, averaging).mul_(roots).mul_(roots.T)
    # Beside a support set that hardly varies, the pool's features are huge, and so is rounding.
    factor = factorise(system, (ROUNDING * weights @ kernel.diagonal()).clamp(min=RIDGE))
    centred_targets = roots * (targets - 1 / targets.shape[1])
    coefficients = roots * solve(factor, centred_targets)
    coefficients -= averaging[:, None] * coefficients.sum(0)
    return coefficients, -averaging @ kernel @ coefficients
