"""`fsl predict`: a classifier file and images to predictions, in bounded memory."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fslcli.data.folders import as_text, walk
from fslcli.data.photos import labelled_images
from fslcli.errors import UserError
from fslcli.pipeline.run import PathLike, Run
from fslcli.report.predictions import FORMATS, Lines, Prediction, Tally
from fslcli.report.text import printable
from fslcli.runtime.progress import note
from fslcli.runtime.threads import thread_map
from fslcli.store.documents import writing_document
from fslcli.store.kinds import ClassifierFile
from fslcli.store.workspace import Workspace

if TYPE_CHECKING:
    from fslcli.engine.classifier import Classifier


def _files(images: Iterable[PathLike]) -> Iterator[str | Prediction]:
    for each in map(str, images):
        if not Path(each).is_dir():
            yield each
            continue
        count = 0
        for count, (_, path) in enumerate(walk(each), 1):  # noqa: B007
            yield path
        if not count:
            yield Prediction(each, error=f"{as_text(each)} holds no images.")


def predict(
    classifier: PathLike,
    images: PathLike | Iterable[PathLike],
    *,
    top_k: int = 1,
    reject: bool = False,
    threshold: float | None = None,
    evaluate: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> Iterator[Prediction]:
    """A prediction for each image in these files and folders, in order. An unreadable one has only an `error`.

    With `reject`, an image less familiar than `threshold`, by default the classifier's own, gets the label None.
    With `evaluate`, `images` are class folders or CSV files, and each prediction has its `truth`.
    """
    if top_k < 1:
        raise UserError(f"--top-k must be 1 or more, not {top_k}.")
    file = ClassifierFile(classifier)
    least = threshold if threshold is not None else file.info.threshold if reject else -np.inf
    sources = [images] if isinstance(images, str | Path) else images
    truths = (
        dict(pair for source in sources for pair in labelled_images(Path(source)))
        if evaluate
        else {}
    )
    model = file.load(Run.of(device=device, precision=precision).runtime())
    predictions = _stream(
        model, file.class_names, _files(truths if evaluate else sources), top_k, least
    )
    return (replace(each, truth=truths.get(each.path)) for each in predictions)


def write_predictions(
    classifier: PathLike,
    images: Iterable[PathLike],
    output: Path | None,
    workspace: Path | None,
    format: str | None,
    top_k: int,
    **options: Any,
) -> tuple[int, int]:
    """Write each line as it comes, to `output` or standard output. Returns the counts of inputs and of failures."""
    classes, suffix = (
        ClassifierFile(classifier).class_names,
        output.suffix[1:].lower() if output else "",
    )
    lines, tally = (
        Lines(format or (suffix if suffix in FORMATS else "table"), classes, top_k),
        Tally(classes),
    )
    seen = failed = 0
    with ExitStack() as stack:
        stream = sys.stdout.buffer
        if output:
            stream = stack.enter_context(
                stack.enter_context(writing_document(Workspace(workspace), output)).open("wb")
            )
        for seen, prediction in enumerate(predict(classifier, images, top_k=top_k, **options), 1):
            text = (lines.header() if seen == 1 else "") + (
                "" if prediction.error else lines.line(prediction)
            )
            stream.write(text.encode(errors="surrogateescape"))
            stream.flush()
            if prediction.error:
                failed += 1
                note(printable(prediction.error))
            else:
                tally.add(prediction)
        if not seen:
            raise UserError(
                "The pipe ended without a path, so the command before this one found no images or failed."
            )
    for line in tally.summary_lines():
        note(printable(line))
    return seen, failed


def _stream(
    model: "Classifier",
    classes: list[str],
    paths: Iterator[str | Prediction],
    top_k: int,
    threshold: float,
) -> Iterator[Prediction]:
    from fslcli.data.decode import load_square

    encoder = model.extractor.encoder

    def load(path: str | Prediction) -> tuple[str, np.ndarray] | Prediction:
        if isinstance(path, Prediction):
            return path
        try:
            return path, load_square(path, encoder.spec)
        except UserError as error:
            return Prediction(path, error=str(error))

    loaded = thread_map(load, paths)
    while batch := list(islice(loaded, encoder.batch_size)):
        images = [item[1] for item in batch if not isinstance(item, Prediction)]
        answers = iter(model.predict(np.stack(images), top_k) if images else ())
        for item in batch:
            if isinstance(item, Prediction):
                yield item
                continue
            labels, probabilities, familiarity = next(answers)
            top = tuple(zip([classes[label] for label in labels], probabilities, strict=True))
            yield Prediction(
                item[0],
                top[0][0] if familiarity >= threshold else None,
                top[0][1],
                familiarity,
                top,
            )
