"""Checks what `adapt --support` states against what is true, on real images.

python -m benchmarks.stated_figures FOLDER ...    Each folder has one folder of images per class.

Every class needs about 50 images.
"""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fslcli.engine import rejection
from fslcli.engine.cross_validation import CrossValidation, ValidatedFit
from fslcli.engine.task_builder import TaskBuilder
from fslcli.pipeline.inputs import InputFlags
from fslcli.pipeline.learners import load_learner
from fslcli.pipeline.run import Run
from fslcli.pipeline.settings import resolve_method
from fslcli.report.quality import accuracy_of
from fslcli.runtime.memory import keep_freed_memory

UNEVEN_SIZES = ((30, 3), (30, 1), (15, 5))
SUPPORT_SIZES = ((1,) * 5, (1, 1), (2,) * 5, (3, 3), (5,) * 5, (10, 3))
DRAWS, PAIR_DRAWS = 40, 2


class ImageSet:
    def __init__(self, folder: Path) -> None:
        run = Run.of()
        inputs = InputFlags(support=folder).find(run)
        file, self.name, self.random = inputs.features(), folder.name, np.random.default_rng(0)
        self.learners = {
            method: load_learner(run, file, resolve_method(inputs, method, None, {}))
            for method in ("auto", "logistic", "ncm")
        }
        self.labels, self.features = (
            file.split("novel").labels,
            torch.from_numpy(file.split("novel").features),
        )

    def draw(
        self, classes: np.ndarray, sizes: tuple[int, ...]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The support rows and the query rows of each class."""
        shuffled = [
            self.random.permutation(np.flatnonzero(self.labels == label)) for label in classes
        ]
        queries = min(len(rows) - size for rows, size in zip(shuffled, sizes, strict=True))
        return [rows[:size] for rows, size in zip(shuffled, sizes, strict=True)], [
            rows[-queries:] for rows in shuffled
        ]

    def fit(self, method: str, support: list[np.ndarray], folds: int) -> ValidatedFit:
        learner, tasks = self.learners[method]
        labels = np.arange(len(support)).repeat(list(map(len, support)))
        features, names = (
            tasks.split.features[np.concatenate(support)],
            list(map(str, range(len(support)))),
        )
        split, rows = (
            replace(tasks.split, features=features, labels=labels, class_names=names),
            np.arange(len(labels)),
        )
        classes = torch.tensor([self.labels[members[0]] for members in support])
        few = TaskBuilder(split, None, 0, tasks.device, tasks.names and tasks.names[classes])
        return CrossValidation(learner, few, rows).run(rows, folds)

    def accuracy(self, method: str, result: ValidatedFit, queries: list[np.ndarray]) -> float:
        logits = result.fit.head(
            self.learners[method][1].bank.features[np.concatenate(queries)][None]
        )[0]
        return 100 * np.mean(
            logits.argmax(1).cpu().numpy() == np.arange(len(queries)).repeat(len(queries[0]))
        )

    def similar_pairs(self) -> list[np.ndarray]:
        """Each class with its nearest other class."""
        means = rejection.prototypes(
            self.features, torch.from_numpy(self.labels), self.labels.max() + 1
        )
        nearest = (means @ means.T).fill_diagonal_(-1).argmax(1).tolist()
        return [np.array(pair) for pair in enumerate(nearest)]


def spread(values: list[float], worst: Callable, sign: str = "") -> str:
    return " | ".join(
        f"{value:{sign}.1f}" for value in (np.mean(values), np.median(values), worst(values))
    )


def uneven_classes(sets: list[ImageSet]) -> None:
    print("| Method | Images | Even | Gain: mean | Median | Worst set |\n|---|---|--:|--:|--:|--:|")
    for method in ("auto", "logistic", "ncm"):
        for large, small in UNEVEN_SIZES:
            by_set = []
            for images in sets:
                scores = []
                for pair in images.similar_pairs() * PAIR_DRAWS:
                    support, queries = images.draw(pair, (large, small))
                    even = [rows[:small] for rows in support]
                    scores.append(
                        [
                            images.accuracy(method, images.fit(method, rows, 0), queries)
                            for rows in (support, even)
                        ]
                    )
                by_set.append(np.mean(scores, axis=0))
            uneven_scores, even_scores = np.transpose(by_set)
            gains = spread(list(uneven_scores - even_scores), min, "+")
            print(
                f"| `{method}` | {large} + {small} | {even_scores.mean():.1f} | {gains} |",
                flush=True,
            )


def one_support_set(
    images: ImageSet, sizes: tuple[int, ...], noise: torch.Tensor
) -> tuple[float, float, float]:
    """Whether the interval holds the truth, and the shares of known and other images rejected."""
    classes = images.random.permutation(images.labels.max() + 1)[: len(sizes)]
    support, queries = images.draw(classes, sizes)
    result = images.fit("auto", support, 5)
    truth = np.arange(len(sizes)).repeat(sizes)[result.held_out_rows]
    report = accuracy_of(
        Counter(zip(truth, result.probabilities.argmax(1), strict=True)), is_cross_validated=True
    )
    low, high = report.get("interval", (np.nan, np.nan))
    covers = (
        float(low <= images.accuracy("auto", result, queries) <= high + 1e-9)
        if report["images"]
        else np.nan
    )
    familiarity = rejection.familiarity(
        images.features, result.fit.prototypes.cpu(), None if report["images"] else noise
    )
    is_rejected, is_other = (
        (familiarity < result.threshold).numpy(),
        ~np.isin(images.labels, classes),
    )
    return (
        covers,
        is_rejected[np.concatenate(queries)].mean(),
        is_rejected[is_other].mean() if is_other.any() else np.nan,
    )


def intervals_and_rejection(sets: list[ImageSet]) -> None:
    print(
        "\n| Images per class | Interval holds: mean | Median | Worst set | Good photos lost: "
        "mean | Median |",
        end="",
    )
    print(" Worst set | Other classes rejected |\n|---|" + "--:|" * 7)
    noise = rejection.noise_features(sets[0].learners["auto"][0].encoder).cpu()
    for sizes in SUPPORT_SIZES:
        by_set = [
            np.mean([one_support_set(images, sizes, noise) for _ in range(DRAWS)], axis=0)
            for images in sets
            if images.labels.max() + 1 >= len(sizes)
        ]
        covers, lost, others = 100 * np.transpose(by_set)
        cells = (
            ", ".join(map(str, sizes)),
            spread(list(covers), min),
            spread(list(lost), max),
            f"{np.nanmean(others):.0f}",
        )
        print(f"| {' | '.join(cells).replace('nan', '-')} |", flush=True)


def main() -> None:
    keep_freed_memory()
    sets = [ImageSet(Path(folder)) for folder in sys.argv[1:]]
    uneven_classes(sets)
    intervals_and_rejection(sets)


if __name__ == "__main__":
    main()
