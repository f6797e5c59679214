"""A classifier from the photos of one class, which says only whether a photo is like them."""

import numpy as np
import torch
from torch import Tensor

from fslcli.engine.classifier import calibration, rejection
from fslcli.engine.classifier.cross_validation import Fit, ValidatedFit
from fslcli.engine.classifier.local_evidence import (
    MAX_PLAIN_PHOTOS,
    MIN_PHOTOS,
    SHARE,
    usual_patches,
)
from fslcli.engine.classifier.patch_scores import LocalEvidence, PatchScorer
from fslcli.engine.head import LinearHead, l2_normalize
from fslcli.errors import UserError


def fit_one_class(
    vectors: np.ndarray,
    originals: np.ndarray,
    folds: int,
    patches: dict[int, np.ndarray],
    strangers: np.ndarray | None,
) -> ValidatedFit:
    """The arguments are as for `CrossValidation`, and `patches` is by row."""
    rows = np.sort(np.unique(originals, return_index=True)[1])
    if len(rows) < MIN_PHOTOS or folds < 2:
        raise UserError(
            f"A classifier of one class needs {MIN_PHOTOS} different photos, and folds above 1, to "
            "learn how much they vary. Add photos, or a folder for a second class."
        )
    features = torch.tensor(vectors)
    rejected = None if strangers is None else l2_normalize(torch.tensor(strangers))
    has_patches = np.isin(rows, list(patches)).sum() >= MIN_PHOTOS
    tested = rows[np.isin(rows, list(patches))] if has_patches else rows
    labels = np.zeros(len(tested), int)
    fold_of = calibration.assign_folds(labels, tested, folds, np.random.default_rng(0))

    def mean_without(left_out: np.ndarray) -> Tensor:
        kept = features[np.setdiff1d(rows, left_out)]
        return rejection.prototypes(kept, torch.zeros(len(kept), dtype=torch.long), ways=1)

    def scorer_of(rows: np.ndarray) -> PatchScorer:
        return usual_patches([patches[row] for row in rows[:MAX_PLAIN_PHOTOS]])

    familiarities, unusual, local = np.zeros(len(tested)), np.zeros(len(tested)), None
    for fold in np.unique(fold_of):
        held_out = tested[is_out := fold_of == fold]
        scores = rejection.familiarity(features[held_out], mean_without(held_out), None, rejected)
        familiarities[is_out] = scores.numpy()
        if has_patches:
            scorer = scorer_of(tested[~is_out])
            unusual[is_out] = scorer.scores(patches[row] for row in held_out)[:, 0]
    if has_patches:
        weight = -SHARE / (1 - SHARE) * familiarities.std() / (unusual.std() + 1e-6)
        familiarities += weight * (unusual - unusual.mean())
        local = LocalEvidence(
            scorer_of(tested), np.array([[0, weight]]), np.array([0, -weight * unusual.mean()])
        )
    head = LinearHead(torch.zeros(1, 1, features.shape[1]), torch.zeros(1, 1))
    fit = Fit(head, mean_without(rows[:0]), features, None, rejected)
    threshold = rejection.threshold_from_held_out(familiarities, labels)
    certain = np.ones((len(tested), 1), np.float32)
    return ValidatedFit(fit, 1.0, threshold, tested, certain, familiarities, fold_of, local)
