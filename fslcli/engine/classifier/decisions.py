"""From probabilities to labels at a chosen risk, and what held-out photos promise of it.

Each promise is a binomial bound that holds with a chance of `CONFIDENCE`, for new photos that come
from the same source as the held-out ones.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

CONFIDENCE = 0.9
SEARCH_CONFIDENCE = 0.95
"""The bound on errors is the best of many cut-offs, so each must meet this stricter one."""


class Rule(NamedTuple):
    cutoffs: Sequence[tuple[int, float]] = ()
    """A photo gets the first of these classes that reaches its cut-off, or else the likeliest."""
    min_probability: float | None = None
    """A label that is less likely than this is unsure."""

    def labels(self, probabilities: np.ndarray) -> np.ndarray:
        """From [..., class] to [...]."""
        labels = probabilities.argmax(-1)
        for label, cutoff in reversed(self.cutoffs):
            labels = np.where(probabilities[..., label] >= cutoff, label, labels)
        return np.asarray(labels)


def choose_rule(
    probabilities: np.ndarray,
    truth: np.ndarray,
    recalls: Sequence[tuple[int, float]],
    max_error: float,
) -> tuple[Rule, dict[str, Any]]:
    """The rule for held-out `probabilities` [photo, class], and its promises and their prices."""
    cutoffs: list[tuple[int, float]] = []
    promises = []
    for label, share in recalls:
        scores = probabilities[truth == label, label]
        for earlier, cutoff in cutoffs:  # A photo that such a class takes is missed at any cut-off.
            scores = np.where(probabilities[truth == label, earlier] >= cutoff, -1, scores)
        cutoff, promise = _recall_cutoff(np.sort(scores), share)
        cutoffs.append((label, cutoff))
        promises.append(promise)
    labels = Rule(cutoffs).labels(probabilities)
    for (label, _), promise in zip(cutoffs, promises, strict=True):
        others = labels[truth != label]
        promise |= {"false_alarms": int((others == label).sum()), "others": len(others)}
    if max_error >= 1:
        return Rule(cutoffs), {"recall": promises}
    of_label = probabilities[np.arange(len(labels)), labels]
    least, promise = _error_cutoff(of_label, labels != truth, max_error)
    return Rule(cutoffs, least), {"recall": promises, "error": promise}


def _upper_bounds(failures: np.ndarray, trials: Any, confidence: float) -> np.ndarray:
    """Clopper and Pearson's bound on a rate."""
    from scipy.special import betaincinv

    bounds = betaincinv(failures + 1, np.maximum(trials - failures, 1), confidence)
    return np.where(failures < trials, bounds, 1)


def _missing_photos(photos: int, failures: int, rate: float, confidence: float) -> int:
    """How many more photos would bring the bound down to `rate`, if none of them fails."""
    from scipy.special import bdtrin

    return max(0, math.ceil(bdtrin(failures, 1 - confidence, rate)) - photos)


def _recall_cutoff(scores: np.ndarray, share: float) -> tuple[float, dict[str, Any]]:
    """A cut-off at the k-th lowest of the sorted `scores` misses those before it.

    A negative score is that of a photo which is missed at any cut-off.
    """
    # The last entries are for missing every photo, which promises nothing.
    promised = 1 - _upper_bounds(np.arange(len(scores) + 1), len(scores), CONFIDENCE)
    cutoffs = np.append(scores, 1)
    misses = max(int((scores < 0).sum()), int((promised >= share).sum()) - 1)
    return float(cutoffs[misses]), {
        "asked": share,
        "promised": float(promised[misses]),
        "photos": len(scores),
        "missing": _missing_photos(len(scores), misses, 1 - share, CONFIDENCE),
    }


def _error_cutoff(
    scores: np.ndarray, is_wrong: np.ndarray, share: float
) -> tuple[float, dict[str, Any]]:
    """The lowest cut-off that keeps the bound within `share`, or else the one of the best bound."""
    order = np.argsort(-scores, kind="stable")
    # A cut-off cannot part photos with the same score.
    counts = np.flatnonzero(np.diff(scores[order], append=-1)) + 1
    errors = is_wrong[order].cumsum()[counts - 1]
    bounds = _upper_bounds(errors, counts, SEARCH_CONFIDENCE)
    best = np.flatnonzero(bounds <= max(share, bounds.min()))[-1]
    sure = int(counts[best])
    missing = _missing_photos(sure, int(errors[best]), share, SEARCH_CONFIDENCE)
    return float(scores[order[sure - 1]]), {
        "asked": share,
        "promised": float(bounds[best]),
        "photos": len(scores),
        "unsure": len(scores) - sure,
        "missing": math.ceil(missing * len(scores) / sure),
    }
