"""What held-out support images tell of a classifier: how to calibrate it, and what counts as unfamiliar."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fslcli.engine.head import l2_normalize

NEVER = -1
FALSE_REJECTIONS = 0.05


def assign_folds(
    classes: np.ndarray, eligible: np.ndarray, folds: int, random: np.random.Generator
) -> np.ndarray:
    """Each image's fold, or NEVER. Every class keeps an image in every fold's training set."""
    assigned, position = np.full(len(classes), NEVER), 0
    for each in np.unique(classes) if folds > 1 else ():
        rows = random.permutation(np.flatnonzero((classes == each) & eligible))
        if (classes == each).sum() > 1:
            assigned[rows] = (position + np.arange(len(rows))) % folds
            position += len(rows)
    return assigned


def smoothed_loss(logits: Tensor, classes: Tensor) -> Tensor:
    """Cross-entropy of [..., sample, class] that allows for one more error than was seen.

    Without that allowance, as in Platt's scaling, a few images that are all right would call for certainty.
    """
    log_probabilities, doubt = logits.log_softmax(-1), 1 / (len(classes) + 2)
    own = log_probabilities[..., torch.arange(len(classes), device=logits.device), classes]
    runner_up = log_probabilities.masked_fill(
        F.one_hot(classes, logits.shape[-1]).bool(), -torch.inf
    ).amax(-1)
    return -torch.lerp(own, runner_up, doubt).mean(-1)


def fit_inverse_temperature(logits: Tensor, classes: Tensor) -> float:
    """The factor on the logits that makes their probabilities fit the held-out classes best."""
    from scipy.optimize import minimize_scalar

    spread = max(float(logits.std(1).mean()), 1e-12)

    def loss(power: float) -> float:
        return float(smoothed_loss(logits * (10**power / spread), classes))

    return float(10 ** minimize_scalar(loss, bounds=(-2, 2), options={"xatol": 0.005}).x / spread)


def prototypes(features: Tensor, classes: Tensor) -> Tensor:
    """[class, feature], of unit length."""
    return l2_normalize(
        features.new_zeros(int(classes.max()) + 1, features.shape[1]).index_add_(
            0, classes, l2_normalize(features)
        )
    )


def familiarity(features: Tensor, prototypes: Tensor) -> Tensor:
    """Each image's cosine with the nearest class. Summaries of middle layers play no part."""
    return (l2_normalize(features[:, : prototypes.shape[1]]) @ prototypes.T).amax(1)


def rejection_threshold(held_out: Tensor, prototypes: Tensor) -> float:
    """The familiarity that 95% of known images reach. Without any held out, that of a typical class with the others."""
    if len(held_out):
        return float(held_out.quantile(FALSE_REJECTIONS))
    return float((prototypes @ prototypes.T).fill_diagonal_(-1).amax(1).quantile(0.25))
