"""`auto` beside scikit-learn's default logistic regression on DINOv2-S's class token.

python -m benchmarks.domains FOLDER ...

Each folder has a folder of at least 6 images for each class. Both get the same support sets.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fslcli.engine import rejection
from fslcli.engine.cross_validation import CrossValidation
from fslcli.pipeline.inputs import InputFlags
from fslcli.pipeline.learners import load_learner
from fslcli.pipeline.run import Run
from fslcli.pipeline.settings import resolve_method
from fslcli.report.statistics import estimate
from fslcli.runtime.memory import keep_freed_memory

DRAWS, BINS = 40, 10


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """The expected calibration error, in points."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return 100 * np.abs(np.bincount(bins, confidence - right)).sum() / len(right)


def measure(folder: Path, shot: int) -> dict[str, list]:
    run, random = Run.of(), np.random.default_rng(shot)
    inputs = InputFlags(support=folder).find(run)
    file, config = inputs.features(), resolve_method(inputs, "auto", None, {})
    learner, tasks = load_learner(run, file, config)
    validation = CrossValidation(learner, tasks, np.arange(len(tasks.split.labels)))
    labels, tokens, scores = tasks.split.labels, file.split("novel").features, defaultdict(list)
    for _ in range(DRAWS):
        support = np.concatenate(
            [
                random.choice(np.flatnonzero(labels == label), shot, replace=False)
                for label in np.unique(labels)
            ]
        )
        query = np.setdiff1d(np.arange(len(labels)), support)
        checked = validation.run(support, folds=5)
        ours = (
            (checked.inverse_temperature * checked.fit.head(checked.fit.features[query][None])[0])
            .softmax(1)
            .numpy()
        )
        theirs = (
            LogisticRegression().fit(tokens[support], labels[support]).predict_proba(tokens[query])
        )
        for name, probabilities in (("auto", ours), ("baseline", theirs)):
            right = probabilities.argmax(1) == labels[query]
            scores[name].append(100 * right.mean())
            scores[f"{name} error"].append(calibration_error(probabilities.max(1), right))
        if len(checked.held_out_rows):
            scores["stated"].append(
                100 * (checked.probabilities.argmax(1) == labels[checked.held_out_rows]).mean()
            )

        # A third of the classes play the strangers.
        known = np.sort(random.permutation(labels.max() + 1)[(labels.max() + 1) // 3 :])
        rows = support[np.isin(labels[support], known)]
        centres = rejection.prototypes(
            torch.from_numpy(tokens[rows]),
            torch.from_numpy(np.searchsorted(known, labels[rows])),
            len(known),
        )
        scores["auroc"].append(
            roc_auc_score(
                np.isin(labels[query], known),
                rejection.familiarity(torch.from_numpy(tokens[query]), centres),
            )
        )
    return scores


def main() -> None:
    keep_freed_memory()
    for shot in (5, 1):
        print(
            f"\n| {shot}-shot | Baseline | `auto` | Paired gain | Stated | ECE, baseline | ECE, "
            "`auto` | AUROC |",
            "|---|" + "--:|" * 7,
            sep="\n",
        )
        gains = []
        for folder in map(Path, sys.argv[1:]):
            scores = measure(folder, shot)
            gain, mean = (
                estimate(np.subtract(scores["auto"], scores["baseline"])),
                {key: np.mean(values) for key, values in scores.items()},
            )
            gains.append(gain.mean)
            stated = f"{mean['stated']:.1f}" if "stated" in mean else "-"
            cells = (
                f"{mean['baseline']:.1f} | {mean['auto']:.1f} | {gain.mean:+.1f} ± "
                f"{gain.ci95:.1f} | {stated}"
            )
            print(
                f"| {folder.name} | {cells} |",
                f"{mean['baseline error']:.1f} | {mean['auto error']:.1f} | {mean['auroc']:.2f} |",
                flush=True,
            )
        print(f"| Mean | | | {np.mean(gains):+.1f} | | | | |")


if __name__ == "__main__":
    main()
