"""Confusion matrices, cut down to a size that can be read."""

from collections.abc import Sequence

import numpy as np

MAX_CLASSES = 40


def confusion_counts(
    truth: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> tuple[list[str], np.ndarray]:
    """The most confused classes by name, and counts [true, predicted].

    A last row and column hold all the other classes together.
    """
    wrong = truth != predicted
    involved = np.bincount(np.append(truth[wrong], predicted[wrong]), minlength=len(classes))
    most_confused = np.argsort(-involved, kind="stable")[:MAX_CLASSES]
    shown = sorted(most_confused, key=lambda index: classes[index])
    place = np.full(len(classes), len(shown))
    place[shown] = range(len(shown))
    side = len(shown) + 1
    counts = np.bincount((place[truth] * side + place[predicted]).ravel(), minlength=side**2)
    return [classes[index] for index in shown], counts.reshape(side, side)
