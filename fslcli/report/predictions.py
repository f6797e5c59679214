"""Predictions as lines of a table, CSV or JSON Lines, and their score on labelled images."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fslcli.errors import unknown
from fslcli.report import quality
from fslcli.report.text import csv_line, printable

FORMATS = ("table", "csv", "jsonl")
NONE_OF_THESE = "(none of these)"


@dataclass(frozen=True)
class Prediction:
    path: str
    label: str | None = None
    """None for "none of these"."""
    probability: float | None = None
    """The likeliest class's, given that the image is of one of the classes."""
    familiarity: float | None = None
    """The cosine with the nearest class, up to 1."""
    top: tuple[tuple[str, float], ...] = ()
    error: str | None = None
    truth: str | None = None
    """The image's own class, when evaluating."""


class Lines:
    """Each line depends on its own prediction alone, so that output streams."""

    def __init__(self, format: str, classes: Sequence[str], top_k: int) -> None:
        if format not in FORMATS:
            raise unknown("format", format, FORMATS)
        self.format, self.ranks = format, range(2, min(top_k, len(classes)) + 1)
        self.width = min(40, max(len(name) for name in [*classes, NONE_OF_THESE]))

    def header(self) -> str:
        if self.format == "csv":
            further = (
                f"{column}_{rank}" for rank in self.ranks for column in ("label", "probability")
            )
            return csv_line(["path", "label", "probability", "familiarity", *further])
        return f"{'label':{self.width}}  probability  path\n" if self.format == "table" else ""

    def line(self, prediction: Prediction) -> str:
        top = [(name, round(share, 6)) for name, share in prediction.top]
        cells = {
            "path": prediction.path,
            "label": prediction.label,
            "probability": top[0][1],
            "familiarity": round(prediction.familiarity or 0, 6),
        }
        if self.format == "csv":
            return csv_line([*cells.values(), *(cell for pair in top[1:] for cell in pair)])
        if self.format == "jsonl":
            ranked = (
                {"top": [{"label": name, "probability": share} for name, share in top]}
                if self.ranks
                else {}
            )
            return json.dumps(cells | ranked) + "\n"
        share = f"{top[0][1]:.1%}" if prediction.label is not None else "-"
        first = f"{printable(prediction.label or NONE_OF_THESE):{self.width}}  {share:>11}  {printable(prediction.path)}\n"
        return first + "".join(
            f"  {printable(name):{self.width - 2}}  {share:11.1%}\n" for name, share in top[1:]
        )


class Tally:
    """Accuracy on images of the classifier's classes, and how well images of other classes are told from them."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = set(classes)
        self.confusions: Counter[tuple[str, str]] = Counter()
        self.familiarities: list[tuple[float, bool]] = []
        self.rejected_strangers = 0

    def add(self, prediction: Prediction) -> None:
        if (truth := prediction.truth) is None:
            return
        self.familiarities.append((prediction.familiarity or 0, truth in self.classes))
        if truth in self.classes:
            self.confusions[truth, prediction.label or NONE_OF_THESE] += 1
        else:
            self.rejected_strangers += prediction.label is None

    def summary_lines(self) -> Iterator[str]:
        if self.confusions:
            yield from quality.summary_lines(quality.accuracy_of(self.confusions), "Accuracy")
        if strangers := len(self.familiarities) - self.confusions.total():
            yield f"{strangers:,} images are of classes it does not have; {self.rejected_strangers:,} were rejected."
        if strangers and self.confusions:
            from sklearn.metrics import roc_auc_score

            scores, known = zip(*self.familiarities, strict=True)
            yield f"AUROC of familiarity, known against other classes: {roc_auc_score(known, scores):.3f}"
