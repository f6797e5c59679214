"""Intervals and paired tests. They cover the draw of episodes, not of the data or the backbone."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np


@dataclass(frozen=True)
class Estimate:
    mean: float
    ci95: float | None
    """Half the width of Student's 95% interval. One value gives none."""
    p: float | None
    """Two-sided, for a true mean of 0."""


def estimate(values: np.ndarray) -> Estimate:
    # scipy.stats has the same functions, and takes a second to import.
    from scipy.special import stdtr, stdtrit

    count, mean = len(values), float(values.mean())
    if count < 2:
        return Estimate(mean, None, None)
    error = float(values.std(ddof=1)) / count**0.5
    p = float(2 * stdtr(count - 1, -abs(mean) / error)) if error else float(mean == 0)
    return Estimate(mean, float(stdtrit(count - 1, 0.975)) * error, p)


def unpaired_p(one: np.ndarray, other: np.ndarray) -> float | None:
    """Welch's two-sided t-test, for results that come from different episodes."""
    from scipy.stats import ttest_ind

    if min(len(one), len(other)) < 2:
        return None
    if not (one.std() or other.std()):
        return float(one[0] == other[0])
    return float(ttest_ind(one, other, equal_var=False).pvalue)


def wilson(right: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval in percent. Unlike Student's, it holds up when all are right."""
    z_squared = NormalDist().inv_cdf(0.975) ** 2
    centre = right + z_squared / 2
    half = (z_squared * (right * (count - right) / count + z_squared / 4)) ** 0.5
    low = 100 * (centre - half) / (count + z_squared)
    high = 100 * (centre + half) / (count + z_squared)
    return max(0.0, low), min(100.0, high)


def balanced_accuracy(
    right: Sequence[int], counts: Sequence[int], is_cross_validated: bool = False
) -> tuple[float, tuple[float, float]]:
    """The mean of the classes' recalls and its 95% interval, in percent.

    The interval is Wilson's for Kish's effective number of images, which the smallest classes
    dominate: 80 and 3 images tell as much as 6 and 6.

    In cross-validation each image is also trained on, so errors are not independent, and the images
    count for half. Folds train on fewer images than the final classifier does, so the upper end
    allows for one error fewer.
    """
    mean = float(np.mean(np.divide(right, counts)))
    effective_count = len(counts) ** 2 / float(np.sum(np.divide(1, counts)))
    if is_cross_validated:
        effective_count /= 2
    low, high = wilson(mean * effective_count, effective_count)
    if is_cross_validated:
        high = wilson(min(mean * effective_count + 1, effective_count), effective_count)[1]
    return 100 * mean, (low, high)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction bounds the chance of any false finding, even among dependent tests."""
    order = np.argsort(p_values, kind="stable")
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(
        np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    )
    return [min(1.0, value) for value in corrected.tolist()]
