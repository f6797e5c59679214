"""Predictions as lines of a table, CSV or JSON Lines, and their score on labelled images."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fslcli.errors import UserError, printable, unknown
from fslcli.report.photos import quality
from fslcli.report.text import csv_line

FORMATS = ("table", "csv", "jsonl", "html")
SUFFIXES = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".html": "html", ".htm": "html"}
MAX_LABEL_WIDTH = 40
NONE_OF_THESE = "(none of these)"


@dataclass(frozen=True)
class Prediction:
    path: str | None
    """None for an image that was given in memory."""
    label: str | None = None
    """None if the image was `rejected`, or if there is an `error`."""
    probability: float | None = None
    """That of `best_guess`, given that the image is of one of the classes."""
    familiarity: float | None = None
    """How much it resembles the nearest class: up to about 1. This is no probability."""
    top: tuple[tuple[str, float], ...] = ()
    """`best_guess` and the next likeliest classes, with their probabilities."""
    error: str | None = None
    """Why the image could not be read."""
    truth: str | None = None
    """The image's own class, when evaluating."""
    truth_probability: float | None = None
    """The probability of `truth`, if that is one of the classifier's classes."""
    rejected: bool = False
    """The image was read, and is too unfamiliar to be of any class: "none of these"."""
    index: int = field(default=0, compare=False)
    """The image's position among those of the call, which tells images in memory apart."""
    unsure: bool = False
    """Under --max-error: a person should check the label."""
    spot: tuple[float, float] | None = None
    """Where a small detail speaks for this answer: (x, y) from 0 to 1, in the backbone's square."""

    @property
    def best_guess(self) -> str | None:
        """The label, or the one that a rejected image would have got."""
        return self.top[0][0] if self.top else self.label


def format_for(output: Path | None, format: str | None) -> str:
    """The format that --format or the suffix of -o asks for."""
    if format and format not in FORMATS:
        raise unknown("format", format, FORMATS)
    suffix = output.suffix.lower() if output else ""
    if suffix in ("", ".txt"):
        return format or "table"
    if format and SUFFIXES.get(suffix, format) != format:
        raise UserError(f"-o {output} does not suit --format {format}. Change one of them.")
    if not format and suffix not in SUFFIXES:
        raise UserError(
            f"-o {output}: predictions cannot be written as {suffix}. End the name in .csv, "
            ".jsonl, .html or .txt, or choose with --format."
        )
    return format or SUFFIXES[suffix]


class Scored(NamedTuple):
    """A prediction with what it was made from. An unreadable image has no arrays."""

    prediction: Prediction
    probabilities: np.ndarray | None = None
    features: np.ndarray | None = None


class PredictionLines:
    """Each line depends on its own prediction alone, so that output streams."""

    def __init__(
        self,
        format: str,
        classes: Sequence[str],
        top_k: int,
        rejects: bool,
        evaluates: bool,
        marks_unsure: bool = False,
    ) -> None:
        """`rejects` adds a column with the likeliest class, which a rejected row would lack.

        `evaluates` adds one with the true label, and `marks_unsure` the column `unsure`.
        """
        self.marks_unsure = marks_unsure
        self.score = "probability" if len(classes) > 1 else "familiarity"
        self.format, self.rejects, self.evaluates = format, rejects, evaluates
        self.ranks = range(2, min(top_k, len(classes)) + 1)
        longest = min(MAX_LABEL_WIDTH, max(map(len, classes)))
        self.label_width = max(longest, len(NONE_OF_THESE))
        self.guess_width = max(longest, len("best guess"))
        self.truth_width = max(longest, len("truth"))

    def header(self) -> str:
        if self.format == "table":
            return self._table_row("label", "best guess", self.score, "truth", "path")
        if self.format == "jsonl":
            return ""
        columns = ["path", "label", "probability", "familiarity"]
        for rank in self.ranks:
            columns += [f"label_{rank}", f"probability_{rank}"]
        return csv_line([*columns, *self._last_cells(Prediction(None))])

    def line(self, prediction: Prediction) -> str:
        (best, probability), *further = ((name, round(share, 6)) for name, share in prediction.top)
        if self.format == "table":
            label = prediction.label or NONE_OF_THESE
            truth, path = prediction.truth or "", prediction.path or ""
            score = f"{'unsure ' * prediction.unsure}{probability:.1%}"
            if self.score == "familiarity":
                score = f"{prediction.familiarity:.3f}"
            rows = [(label, best, score, truth, path)]
            rows += [(f"  {name}", "", f"{share:.1%}", "", "") for name, share in further]
            return "".join(self._table_row(*row) for row in rows)
        cells = {
            "path": prediction.path,
            "label": prediction.label,
            "probability": probability,
            "familiarity": round(prediction.familiarity or 0, 6),
        }
        last = self._last_cells(prediction)
        if self.format == "csv":
            return csv_line([*cells.values(), *chain.from_iterable(further), *last.values()])
        top = [{"label": name, "probability": p} for name, p in [(best, probability), *further]]
        return json.dumps(cells | ({"top": top} if further else {}) | last) + "\n"

    def _last_cells(self, prediction: Prediction) -> dict[str, str | bool | None]:
        """Columns that only some flags add come last, so that the others keep their positions."""
        cells: dict[str, str | bool | None] = {}
        if self.rejects:
            cells["best_guess"] = prediction.best_guess
        if self.evaluates:
            cells["truth"] = prediction.truth
        if self.marks_unsure:
            cells["unsure"] = prediction.unsure
        return cells

    def _table_row(self, label: str, guess: str, probability: str, truth: str, path: str) -> str:
        cells = [printable(label).ljust(self.label_width)]
        if self.rejects:
            cells.append(printable(guess).ljust(self.guess_width))
        cells.append(
            probability.rjust(len("unsure 100.0%" if self.marks_unsure else "probability"))
        )
        if self.evaluates and path:
            cells.append(printable(truth).ljust(self.truth_width))
        if path:
            cells.append(printable(path))
        return "  ".join(cells) + "\n"


class Tally:
    """Accuracy on the classifier's own classes, and how well it recognises strangers to them."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = set(classes)
        self.confusions: Counter[tuple[str, str]] = Counter()
        self.familiarities: list[tuple[float, bool]] = []
        self.rejected_strangers = self.unsure = self.sure_and_wrong = 0

    def add(self, prediction: Prediction) -> None:
        if (truth := prediction.truth) is None or prediction.error:
            return
        self.familiarities.append((prediction.familiarity or 0, truth in self.classes))
        if truth in self.classes:
            self.confusions[truth, prediction.label or NONE_OF_THESE] += 1
            self.unsure += prediction.unsure
            self.sure_and_wrong += not prediction.unsure and prediction.label not in (None, truth)
        else:
            self.rejected_strangers += prediction.label is None

    def summary_lines(self, title: str) -> Iterator[str]:
        if self.confusions and len(self.classes) == 1:
            [name] = self.classes
            accepted, images = self.confusions[name, name], self.confusions.total()
            yield f"Accepted {accepted:,} of {images:,} images of {name}."
        elif self.confusions:
            yield from quality.summary_lines(quality.accuracy_of(self.confusions), title)
        if self.unsure:
            labelled = (n for (_, label), n in self.confusions.items() if label in self.classes)
            sure, wrong = sum(labelled) - self.unsure, self.sure_and_wrong
            yield f"Unsure: {self.unsure:,}. Wrong among the {sure:,} sure labels: {wrong:,}."
        if strangers := len(self.familiarities) - self.confusions.total():
            yield (
                f"{strangers:,} images are of classes that the classifier does not have; "
                f"{self.rejected_strangers:,} were rejected."
            )
        if strangers and self.confusions:
            from sklearn.metrics import roc_auc_score

            scores, is_known = zip(*self.familiarities, strict=True)
            auroc = roc_auc_score(is_known, scores)
            yield f"AUROC of familiarity, known against other classes: {auroc:.3f}"
