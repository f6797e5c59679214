"""How good a classifier is, in numbers and in words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fslcli.report.statistics import wilson

MAX_LISTED = 8
SUSPECT_OWN, SUSPECT_OTHER = 0.1, 0.5
"""A held-out image looks mislabelled if its own class gets less than the first, and another more than the second."""


def accuracy_of(confusions: Counter[tuple[str, str]]) -> dict[str, Any]:
    """From counts of (true, predicted) pairs."""
    images, right = (
        confusions.total(),
        sum(count for (true, said), count in confusions.items() if true == said),
    )
    if not images:
        return {"images": 0, "confused": []}
    mistakes = [[*pair, count] for pair, count in confusions.most_common() if pair[0] != pair[1]]
    return {
        "images": images,
        "accuracy": 100 * right / images,
        "interval": wilson(right, images),
        "confused": mistakes,
    }


def assess(
    classes: Sequence[str],
    names: Sequence[str],
    hashes: Sequence[str],
    labels: np.ndarray,
    held: np.ndarray,
    probabilities: np.ndarray,
) -> dict[str, Any]:
    """`probabilities` [image, class] are those of the support rows `held`, from classifiers that did not see them."""
    said, own = probabilities.argmax(1), probabilities[np.arange(len(held)), labels[held]]
    suspects = [
        [names[held[row]], classes[said[row]], float(probabilities[row].max())]
        for row in own.argsort()
        if own[row] < SUSPECT_OWN and probabilities[row].max() > SUSPECT_OTHER
    ]
    copies: dict[str, list[str]] = {}
    for content, name, label in zip(hashes, names, labels, strict=True):
        copies.setdefault(content, []).append(f"{name} ({classes[label]})")
    return accuracy_of(
        Counter(
            (classes[true], classes[each]) for true, each in zip(labels[held], said, strict=True)
        )
    ) | {
        "suspects": suspects,
        "duplicates": [each for each in copies.values() if len(each) > 1],
        "untested": [name for label, name in enumerate(classes) if label not in labels[held]],
    }


def _listing(title: str, lines: list[str]) -> Iterator[str]:
    if lines:
        yield title
        yield from (f"  {line}" for line in lines[:MAX_LISTED])
        if len(lines) > MAX_LISTED:
            yield f"  and {len(lines) - MAX_LISTED:,} more"


def summary_lines(report: dict[str, Any], title: str = "Cross-validated accuracy") -> Iterator[str]:
    if report["images"]:
        (low, high), images = report["interval"], report["images"]
        yield f"{title}: {report['accuracy']:.1f}% (95% interval {low:.1f} to {high:.1f}), on {images:,} images"
        yield from _listing("Not tested, having too few images:", report.get("untested", []))
    else:
        yield "No image was held out, so there is no accuracy and the probabilities are not calibrated."
        yield "Both need two images of a class, and the setting folds above 1."
    yield from _listing(
        "Confused:",
        [f"{true} taken for {said}: {count}" for true, said, count in report["confused"]],
    )
    yield from _listing(
        "Perhaps mislabelled:",
        [
            f"{name} looks like {said} ({share:.0%})"
            for name, said, share in report.get("suspects", [])
        ],
    )
    yield from _listing(
        "The same file under several classes:",
        [" = ".join(each) for each in report.get("duplicates", [])],
    )
