"""A classifier or its export, loaded once, that answers for images. `fslcli.load` gives one."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from fslcli.data.labels.labelled import LabelledImage
from fslcli.engine.classifier.decisions import Rule
from fslcli.engine.classifier.numpy_head import Outputs
from fslcli.errors import UserError
from fslcli.pipeline.predict.label_next import Choice, KnownImages, choose_to_label
from fslcli.pipeline.predict.queries import Images, Query, decoded_batches, single_images
from fslcli.pipeline.predict.scorers import ExportScorer, FileScorer
from fslcli.pipeline.run import Run
from fslcli.report.photos.predictions import Prediction, Scored
from fslcli.store.exported import AnyClassifier
from fslcli.store.kinds import ClassifierFile


@dataclass(frozen=True)
class Decision:
    """How scores become a prediction."""

    top_k: int = 1
    threshold: float | None = None
    """An image that is less familiar is rejected. None rejects nothing."""

    @classmethod
    def of(
        cls,
        file: AnyClassifier,
        classes: list[str],
        top_k: int,
        reject: bool,
        threshold: float | None,
    ) -> "Decision":
        if top_k < 1:
            raise UserError(f"--top-k must be 1 or more, not {top_k}.")
        if threshold is not None and math.isnan(threshold):
            raise UserError("--threshold must be a number, such as 0.5.")
        reject = reject or len(classes) == 1  # Such a classifier has no other answer.
        return cls(top_k, file.threshold if threshold is None and reject else threshold)


LIKELIEST_CLASS = Decision()


def decide(
    classes: list[str],
    probabilities: np.ndarray,
    familiarity: float,
    spots: np.ndarray,
    rule: Rule,
    decision: Decision,
) -> Prediction:
    """The arrays are one image's `Outputs`."""
    label, likeliest = int(rule.labels(probabilities)), np.argsort(-probabilities, kind="stable")
    ranked = [label, *likeliest[likeliest != label][: decision.top_k - 1]]
    top = tuple((classes[index], float(probabilities[index])) for index in ranked)
    (name, probability), least = top[0], rule.min_probability or 0
    rejected = decision.threshold is not None and familiarity < decision.threshold
    x, y = spots[-1 if rejected else label].tolist()
    return Prediction(
        None,
        None if rejected else name,
        probability,
        familiarity,
        top,
        rejected=rejected,
        unsure=probability < least and not rejected,
        spot=None if math.isnan(x) else (x, y),
    )


class Model:
    """A classifier in memory. It never reads its file again, and threads may share it."""

    def __init__(self, file: AnyClassifier, run: Run, remembers: bool = False) -> None:
        """If it `remembers`, files' features are cached, and the network is loaded on demand."""
        self.file, self._classes, self._rule = file, file.class_names, file.rule
        self._scorer: FileScorer | ExportScorer
        self._known: KnownImages | None
        if isinstance(file, ClassifierFile):
            self._scorer, self._known = FileScorer(file, run, remembers), KnownImages.of(file)
        else:
            self._scorer, self._known = ExportScorer(file), None

    @property
    def classes(self) -> list[str]:
        return list(self._classes)

    @property
    def threshold(self) -> float:
        """The familiarity below which `reject=True` rejects an image."""
        return self.file.threshold

    def predict(
        self,
        images: Images,
        *,
        top_k: int = 1,
        reject: bool = False,
        threshold: float | None = None,
    ) -> list[Prediction]:
        """A prediction for each image, in order. One image gives a list of one.

        `images` are files, folders, encoded bytes, open files, PIL images, arrays or tensors, alone
        or in any iterable. Arrays are RGB: uint8, or floats from 0 to 1. An image that cannot be
        read raises nothing, and gets only an `error`.
        """
        decision = Decision.of(self.file, self._classes, top_k, reject, threshold)
        return [scored.prediction for scored in self.score(single_images(images), decision)]

    def label_next(self, images: Images, count: int) -> list[Prediction]:
        """Of these images, the `count` whose labels would help most. Each has its `index`."""
        return self.choose_to_label(single_images(images), count).chosen

    def __repr__(self) -> str:
        return f"<fslcli.Model of {self.file.path.name}: {len(self._classes)} classes>"

    def outputs(self, pixels: np.ndarray) -> Outputs:
        """The arrays behind the predictions, for uint8 [image, side, side, 3]."""
        return self._scorer([Query(None, image) for image in pixels])

    # The commands use the methods below. Their `images` come from `single_images`.

    def score(self, images: Iterable[Any], decision: Decision) -> Iterator[Scored]:
        """In order and in bounded memory."""
        positions = count()
        cached = self._scorer.cache.get if self._scorer.cache else None
        for batch in decoded_batches(images, self.file.backbone, self._scorer.batch_size, cached):
            readable = [query for query in batch if not query.error]
            rows = zip(*(self._scorer(readable) if readable else ()), strict=True)
            for query, index in zip(batch, positions, strict=False):
                if query.error:
                    yield Scored(Prediction(query.path, error=query.error, index=index))
                    continue
                probabilities, familiarity, features, spots = next(rows)
                prediction = decide(
                    self._classes, probabilities, float(familiarity), spots, self._rule, decision
                )
                yield Scored(
                    replace(prediction, path=query.path, index=index), probabilities, features
                )

    def evaluate(
        self, images: list[LabelledImage], decision: Decision = LIKELIEST_CLASS
    ) -> Iterator[Prediction]:
        """Predictions with their `truth`."""
        position = {name: index for index, name in enumerate(self._classes)}
        scores = self.score((image.path for image in images), decision)
        for image, (prediction, probabilities, _) in zip(images, scores, strict=True):
            own = None
            if probabilities is not None and image.label in position:
                own = float(probabilities[position[image.label]])
            yield replace(prediction, truth=image.label, truth_probability=own)

    def choose_to_label(
        self,
        images: Iterable[Any],
        count: int,
        decision: Decision = LIKELIEST_CLASS,
        on_scored: Callable[[Prediction], None] = lambda prediction: None,
    ) -> Choice:
        """Strangers are never chosen, whether or not `decision` rejects them."""
        if not self._known:
            raise UserError("--label-next needs the classifier's .h5 file, and not its export.")
        if len(self._classes) == 1:
            raise UserError("--label-next finds photos between classes, so it needs two.")
        threshold = self.threshold if decision.threshold is None else decision.threshold
        scores = self.score(images, Decision(decision.top_k, threshold))
        return choose_to_label(scores, self._known, count, threshold, on_scored)
