"""`auto`: linear classifiers over a backbone's layers, averaged by how well each predicts held-out support images.

Inductive. Middle layers help on textures, satellite tiles and drawings, and hurt on birds, so the data must choose.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fslcli.engine.calibration import NEVER, assign_folds, fit_inverse_temperature, smoothed_loss
from fslcli.engine.head import LinearHead, Transform
from fslcli.engine.task import Task
from fslcli.settings.methods import AutoSettings
from fslcli.solvers.span import Span

FOLDS, MAX_JUDGED, MAX_JUDGED_CLASSES = 5, 400, 50
MIN_WEIGHT = 0.02


@dataclass(frozen=True)
class Candidate:
    shares: tuple[float, ...]
    """The share of the variance that each group of middle layers gets. The usual features have the rest."""
    whiten: bool
    """A discriminant with a shrunken within-class covariance, in place of ridge regression."""
    shrinkage: float

    @property
    def handicap(self) -> float:
        """In nats. A tie goes to the usual features under ridge regression, which is hard to beat on photos."""
        return 2 * sum(self.shares) + self.whiten


UNJUDGED_SHARE, UNJUDGED_INVERSE_TEMPERATURE = 0.04, 12.0
"""For one image a class, where nothing can be held out."""


def fit(task: Task, settings: AutoSettings) -> LinearHead:
    groups = task.groups or [[task.support.shape[2]]]
    transform = Transform(blocks=tuple(size for group in groups for size in group))
    fitted = [
        _fit_episode(features, task, groups, settings) for features in transform(task.support)
    ]
    return LinearHead(
        torch.stack([weight for weight, _ in fitted]),
        torch.stack([bias for _, bias in fitted]),
        transform,
    )


def _candidates(middle_groups: int, settings: AutoSettings) -> list[Candidate]:
    """No middle layers; each group of them alone; and all groups alike."""
    mixtures = [
        np.zeros(middle_groups),
        *(share * row for row in np.eye(middle_groups) for share in settings.shares),
    ]
    mixtures += (
        [np.full(middle_groups, max(settings.shares) / middle_groups)] if middle_groups > 1 else []
    )
    heads = [(False, settings.ridge), *((True, each) for each in settings.shrinkages)]
    return [Candidate(tuple(mixture.tolist()), *head) for mixture, head in product(mixtures, heads)]


def _fit_episode(
    features: Tensor, task: Task, groups: Sequence[Sequence[int]], settings: AutoSettings
) -> tuple[Tensor, Tensor]:
    # Each group is scaled to a total variance of 1, which its blocks share equally.
    lengths, classes = [sum(group) for group in groups], task.tensor(task.classes).long()
    variances = [
        (len(group) * block.sum()).clamp(min=1e-8).expand(len(block))
        for group, part in zip(groups, features.var(0, correction=0).split(lengths), strict=True)
        for block in part.split(list(group))
    ]
    scale = torch.cat(variances).rsqrt()
    scaled = features * scale
    factors = _judge(scaled.split(lengths, dim=1), task, _candidates(len(groups) - 1, settings))
    factors = factors or {
        Candidate(
            (UNJUDGED_SHARE,) * (len(groups) - 1), False, settings.ridge
        ): UNJUDGED_INVERSE_TEMPERATURE
    }

    weight, bias = features.new_zeros(task.ways, features.shape[1]), features.new_zeros(task.ways)
    for candidate, factor in factors.items():
        columns, mixture = _mixture(candidate, lengths, task)
        own_weight, own_bias = _train(scaled[:, columns] * mixture, classes, candidate)
        weight[:, columns] += factor * own_weight * mixture * scale[columns]
        bias += factor * own_bias
    return weight, bias


def _mixture(candidate: Candidate, lengths: list[int], task: Task) -> tuple[Tensor, Tensor]:
    """The columns that a candidate uses, and the factor on each."""
    shares = np.repeat([max(0, 1 - sum(candidate.shares)), *candidate.shares], lengths)
    return task.tensor(np.flatnonzero(shares)), task.tensor(
        np.sqrt(shares[shares > 0], dtype=float)
    )


def _judge(
    groups: Sequence[Tensor], task: Task, candidates: list[Candidate]
) -> dict[Candidate, float]:
    """The factor on each worthwhile candidate's logits: its calibration, times its posterior weight."""
    random = task.rng.shared("judging")
    sizes = np.bincount(task.classes)
    judged = np.lexsort((random.random(len(sizes)), sizes < 2))[:MAX_JUDGED_CLASSES]
    rows = np.concatenate(
        [np.flatnonzero(task.classes == each)[: MAX_JUDGED // len(judged)] for each in judged]
    )
    labels = np.unique(task.classes[rows], return_inverse=True)[1]
    fold_of = assign_folds(labels, np.ones(len(rows), bool), FOLDS, random)
    folds = [task.tensor(fold_of == fold) for fold in np.unique(fold_of[fold_of != NEVER])]
    if not folds:
        return {}

    # Centred, since a middle layer's mean can dwarf its spread in float32.
    parts = [
        Span((group[task.tensor(rows)] - group.mean(0))[None]).coordinates[0] for group in groups
    ]
    compact, classes = torch.cat(parts, dim=1), task.tensor(labels)
    truth, inverse_temperatures, losses = torch.cat([classes[held] for held in folds]), [], []
    for candidate in candidates:
        columns, mixture = _mixture(candidate, [part.shape[1] for part in parts], task)
        mixed = compact[:, columns] * mixture
        logits = torch.cat(
            [
                F.linear(mixed[held], *_train(mixed[~held], classes[~held], candidate))
                for held in folds
            ]
        )
        inverse_temperatures.append(fit_inverse_temperature(logits, truth))
        losses.append(
            len(truth) * float(smoothed_loss(inverse_temperatures[-1] * logits, truth))
            + candidate.handicap
        )
    weights = (-torch.tensor(losses)).softmax(0)
    weights = torch.where(weights >= MIN_WEIGHT * weights.max(), weights, 0)
    factors = weights / weights.sum() * torch.tensor(inverse_temperatures)
    return {
        candidate: factor
        for candidate, factor in zip(candidates, factors.tolist(), strict=True)
        if factor
    }


def _train(features: Tensor, classes: Tensor, candidate: Candidate) -> tuple[Tensor, Tensor]:
    """Weight [class, feature] and bias. Every class counts alike, however many images it has."""
    one_hot = F.one_hot(classes).float()
    sizes = one_hot.sum(0)
    means = (one_hot / sizes).T @ features
    centre = means.mean(0)
    means = means - centre
    if candidate.whiten:
        residuals = features - centre - means[classes]
        variance = residuals.square().sum() / max(1, len(classes) - len(sizes)) + 1e-6
        weight = _shrunken_inverse(residuals, candidate.shrinkage * variance, means)
        return weight, -(weight * means).sum(1) / 2 - weight @ centre
    balanced = (features - centre) * (sizes.mean() / sizes[classes, None]).sqrt()
    weight = _shrunken_inverse(balanced, candidate.shrinkage, means) * (
        sizes.mean() / candidate.shrinkage
    )
    return weight, -weight @ centre


def _shrunken_inverse(rows: Tensor, ridge: Tensor | float, vectors: Tensor) -> Tensor:
    """vectors (I + rows^T rows / ridge)^-1, by the smaller of the two systems that give it."""
    few = len(rows) < rows.shape[1]
    system = rows @ rows.T if few else rows.T @ rows
    system.diagonal().add_(ridge)
    if few:
        return vectors - torch.linalg.solve(system, rows @ vectors.T).T @ rows
    return ridge * torch.linalg.solve(system, vectors.T).T
