"""Running a classifier file on image files, and scoring it on labelled ones."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from fslcli.data.folders import counted
from fslcli.data.labelled import LabelledImage
from fslcli.data.photos import content_hashes
from fslcli.errors import UserError, short_list
from fslcli.pipeline.notes import print_notes
from fslcli.pipeline.run import Run
from fslcli.report.predictions import Prediction
from fslcli.runtime.threads import thread_map
from fslcli.store.kinds import ClassifierFile

if TYPE_CHECKING:
    from fslcli.engine.classifier import Classifier


class FileClassifier:
    """An image that is less familiar than `threshold` gets no label."""

    def __init__(
        self, file: ClassifierFile, run: Run, top_k: int = 1, threshold: float = -np.inf
    ) -> None:
        self.file, self.run, self.top_k, self.threshold = file, run, top_k, threshold
        self.classes = file.class_names

    @cached_property
    def model(self) -> "Classifier":
        return self.file.load(self.run.runtime())

    def predict(self, paths: Iterable[str | Prediction]) -> Iterator[Prediction]:
        """In order and in bounded memory. A `Prediction` in `paths` is an error to pass on."""
        batch_size, loaded = self.model.extractor.encoder.batch_size, thread_map(self._load, paths)
        while batch := list(islice(loaded, batch_size)):
            images = [item[1] for item in batch if not isinstance(item, Prediction)]
            answers = iter(self.model.predict(np.stack(images), self.top_k) if images else ())
            for item in batch:
                if isinstance(item, Prediction):
                    yield item
                    continue
                labels, probabilities, familiarity = next(answers)
                names = [self.classes[label] for label in labels]
                label = names[0] if familiarity >= self.threshold else None
                top = tuple(zip(names, probabilities, strict=True))
                yield Prediction(item[0], label, probabilities[0], familiarity, top)

    def evaluate(self, images: list[LabelledImage]) -> Iterator[Prediction]:
        """Predictions with their `truth`."""
        predictions = self.predict(image.path for image in images)
        for image, prediction in zip(images, predictions, strict=True):
            yield replace(prediction, truth=image.label)

    def _load(self, path: str | Prediction) -> tuple[str, np.ndarray] | Prediction:
        from fslcli.data.decode import load_square

        if isinstance(path, Prediction):
            return path
        try:
            return path, load_square(path, self.file.backbone.spec, self.file.backbone.decoding)
        except UserError as error:
            return Prediction(path, error=str(error))


def unseen_images(
    images: list[LabelledImage], support_hashes: set[str]
) -> tuple[list[LabelledImage], list[str]]:
    """The images that the classifier was not trained on, and their hashes."""
    pairs = zip(images, content_hashes(image.path for image in images), strict=True)
    unseen = [(image, content) for image, content in pairs if content not in support_hashes]
    if seen := len(images) - len(unseen):
        print_notes([f"Left out {counted(seen, 'image')} that the classifier was trained on."])
    return [image for image, _ in unseen], [content for _, content in unseen]


def with_matched_labels(images: list[LabelledImage], classes: list[str]) -> list[LabelledImage]:
    """Spell labels as the classifier does, and name the classes that have no match.

    Case and separators may differ, and so may the outer folders of a nested name.
    """

    def loose(name: str) -> str:
        return "/" + re.sub(r"[\s_-]+", " ", name.casefold()) + "/"

    labels = {image.label for image in images}
    free = {name: loose(name) for name in classes if name not in labels}
    matches = {}
    for label in sorted(labels - set(classes)):
        text = loose(label)
        fitting = [name for name, other in free.items() if text in other or other in text]
        if len(fitting) == 1:
            matches[label] = fitting[0]
    uses = Counter(matches.values())
    matches = {label: name for label, name in matches.items() if uses[name] == 1}
    listings = {
        "Matched to the classifier's classes": [f"{a} as {b}" for a, b in matches.items()],
        "Not classes of the classifier": sorted(labels - set(classes) - matches.keys()),
        "No images for its classes": sorted(free.keys() - matches.values()),
    }
    print_notes(f"{title}: {short_list(names, 20)}" for title, names in listings.items() if names)
    return [image._replace(label=matches.get(image.label, image.label)) for image in images]
