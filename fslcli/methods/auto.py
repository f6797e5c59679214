"""`auto`: linear classifiers over a backbone's layers, averaged by how well each predicts held-out support images.

Inductive. Middle layers help on textures, satellite tiles and drawings, and hurt on birds, so the data must choose.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fslcli.methods.held_out import NEVER, assign_folds, best_sharpness, smoothed_loss
from fslcli.methods.span import Span
from fslcli.methods.task import Head, Task, Transform
from fslcli.settings.methods import AutoSettings

FOLDS, MOST_JUDGED, MOST_JUDGED_CLASSES = 5, 600, 60
LEAST_WEIGHT = 0.02


@dataclass(frozen=True)
class Candidate:
    middle: float
    """The middle layers' share of the variance."""
    whiten: bool
    """A discriminant with a shrunken within-class covariance, in place of ridge regression."""
    shrinkage: float

    @property
    def handicap(self) -> float:
        """In nats. A tie goes to the usual features under ridge regression, which is hard to beat on photos."""
        return 2 * self.middle + self.whiten


UNJUDGED, UNJUDGED_SHARPNESS = Candidate(0.15, False, 0.3), 12.0
"""For one image a class, where nothing can be held out."""


def fit(task: Task, settings: AutoSettings) -> Head:
    blocks = task.blocks or (task.support.shape[2],)
    transform, shares = Transform(blocks=blocks), settings.middle_shares if len(blocks) > 1 else (0.0,)
    heads = [(False, settings.ridge), *((True, each) for each in settings.shrinkages)]
    candidates = [Candidate(share, *head) for share, head in product(shares, heads)]
    fitted = [_fit_episode(features, task, blocks, candidates) for features in transform(task.support)]
    return Head(torch.stack([weight for weight, _ in fitted]), torch.stack([bias for _, bias in fitted]), transform)


def _fit_episode(
    features: Tensor, task: Task, blocks: tuple[int, ...], candidates: list[Candidate]
) -> tuple[Tensor, Tensor]:
    # Each block is scaled to a total variance of 1, and the middle ones then share theirs.
    variances = [
        block.var(0, correction=0).sum().clamp(min=1e-8).expand(block.shape[1]) for block in features.split(blocks, 1)
    ]
    scale = torch.cat(variances).rsqrt()
    scale[blocks[0] :] /= max(1, len(blocks) - 1) ** 0.5
    scaled, classes = features * scale, task.tensor(task.classes).long()

    weight, bias = features.new_zeros(task.ways, features.shape[1]), features.new_zeros(task.ways)
    for candidate, factor in _judge(scaled, blocks[0], task, candidates).items():
        mixture = _mixture(scaled, blocks[0], candidate.middle)
        own_weight, own_bias = _train(scaled * mixture, classes, candidate)
        weight += factor * own_weight * mixture * scale
        bias += factor * own_bias
    return weight, bias


def _mixture(features: Tensor, usual: int, middle: float) -> Tensor:
    return torch.cat(
        [features.new_full((usual,), 1 - middle), features.new_full((features.shape[1] - usual,), middle)]
    ).sqrt()


def _judge(features: Tensor, usual: int, task: Task, candidates: list[Candidate]) -> dict[Candidate, float]:
    """The factor on each worthwhile candidate's logits: its calibration, times its posterior weight."""
    random = task.chance.shared("judging")
    sizes = np.bincount(task.classes)
    judged = np.lexsort((random.random(len(sizes)), sizes < 2))[:MOST_JUDGED_CLASSES]
    rows = np.concatenate([np.flatnonzero(task.classes == each)[: MOST_JUDGED // len(judged)] for each in judged])
    labels = np.unique(task.classes[rows], return_inverse=True)[1]
    fold_of = assign_folds(labels, np.ones(len(rows), bool), FOLDS, random)
    folds = [task.tensor(fold_of == fold) for fold in np.unique(fold_of[fold_of != NEVER])]
    if not folds:
        return {UNJUDGED: UNJUDGED_SHARPNESS}

    parts = [Span(part[None]).coordinates[0] for part in features[task.tensor(rows)].tensor_split([usual], dim=1)]
    compact, classes = torch.cat(parts, dim=1), task.tensor(labels)
    truth, sharpnesses, losses = torch.cat([classes[held] for held in folds]), [], []
    for candidate in candidates:
        mixed = compact * _mixture(compact, parts[0].shape[1], candidate.middle)
        logits = torch.cat([F.linear(mixed[held], *_train(mixed[~held], classes[~held], candidate)) for held in folds])
        sharpnesses.append(best_sharpness(logits, truth))
        losses.append(len(truth) * float(smoothed_loss(sharpnesses[-1] * logits, truth)) + candidate.handicap)
    weights = (-torch.tensor(losses)).softmax(0)
    weights = torch.where(weights >= LEAST_WEIGHT * weights.max(), weights, 0)
    factors = weights / weights.sum() * torch.tensor(sharpnesses)
    return {candidate: factor for candidate, factor in zip(candidates, factors.tolist(), strict=True) if factor}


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
    weight = _shrunken_inverse(balanced, candidate.shrinkage, means) * (sizes.mean() / candidate.shrinkage)
    return weight, -weight @ centre


def _shrunken_inverse(rows: Tensor, ridge: Tensor | float, vectors: Tensor) -> Tensor:
    """vectors (I + rows^T rows / ridge)^-1, by the smaller of the two systems that give it."""
    few = len(rows) < rows.shape[1]
    system = rows @ rows.T if few else rows.T @ rows
    system.diagonal().add_(ridge)
    if few:
        return vectors - torch.linalg.solve(system, rows @ vectors.T).T @ rows
    return ridge * torch.linalg.solve(system, vectors.T).T
