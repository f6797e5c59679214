"""`fsl predict`: a classifier file and images to predictions, in bounded memory."""

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

from fslcli.data.folders import Skipped, as_text, walk
from fslcli.data.labelled import LabelledImage, read_labelled
from fslcli.errors import UserError, short_list
from fslcli.pipeline.notes import print_notes
from fslcli.pipeline.predictions import FileClassifier, unseen_images, with_matched_labels
from fslcli.pipeline.run import PathLike, Run
from fslcli.report import quality
from fslcli.report.predictions import Prediction, PredictionLines, Tally, format_for
from fslcli.settings.base import Overrides, build
from fslcli.settings.images import TableSettings
from fslcli.store.documents import check_document, writing_document
from fslcli.store.kinds import ClassifierFile
from fslcli.store.workspace import Workspace


def predict(
    classifier: PathLike,
    images: PathLike | Iterable[PathLike],
    *,
    top_k: int = 1,
    reject: bool = False,
    threshold: float | None = None,
    evaluate: bool = False,
    data: PathLike | None = None,
    settings: Overrides | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Iterator[Prediction]:
    """A prediction for each image in these files and folders, in order.

    An unreadable image gets only an `error`. With `reject`, an image that is less familiar than
    `threshold`, by default the classifier's own, gets the label None.

    With `evaluate`, `images` are class folders or tables, each prediction has its `truth`, and the
    support images are left out. `data` and `settings` say how to read a table.
    """
    sources = [images] if isinstance(images, str | Path) else images
    options = top_k, reject, threshold, evaluate, data, settings, device, precision
    return _predictions(ClassifierFile(classifier), [sources], *options)


def _predictions(
    file: ClassifierFile,
    groups: Iterable[Iterable[PathLike]],
    top_k: int,
    reject: bool,
    threshold: float | None,
    evaluate: bool,
    data: PathLike | None,
    settings: Overrides | None,
    device: str,
    precision: str,
) -> Iterator[Prediction]:
    """Each of the `groups` of paths is answered in full before the next is asked for."""
    if top_k < 1:
        raise UserError(f"--top-k must be 1 or more, not {top_k}.")
    if threshold is not None and math.isnan(threshold):
        raise UserError("--threshold must be a number, such as 0.5.")
    if (data or settings) and not evaluate:
        raise UserError("--data and --set are for reading a table of labels. Add --evaluate.")
    columns = build(TableSettings, settings, owner="predict")
    file.require_intact()
    if threshold is None and reject:
        threshold = file.info.threshold
    if threshold is not None:
        print_notes([quality.rejection_line(file.info.report, threshold)])
    run = Run.of(device=device, precision=precision)
    classifier = FileClassifier(file, run, top_k, -math.inf if threshold is None else threshold)
    if evaluate:
        return classifier.evaluate(_test_images(file, chain.from_iterable(groups), columns, data))
    return chain.from_iterable(classifier.predict(_image_files(group)) for group in groups)


def _image_files(sources: Iterable[PathLike]) -> Iterator[str | Prediction]:
    for source in map(str, sources):
        if not Path(source).is_dir():
            yield source
            continue
        skipped, is_empty = Skipped(), True
        for _, path in walk(source, skipped):
            is_empty = False
            yield path
        print_notes(skipped.notes())
        if is_empty:
            yield Prediction(source, error=f"{as_text(source)} holds no images.")


def _test_images(
    file: ClassifierFile, sources: Iterable[PathLike], columns: TableSettings, data: PathLike | None
) -> list[LabelledImage]:
    by_path: dict[str, LabelledImage] = {}
    for source in sources:
        found = read_labelled(Path(source), columns, Path(data) if data else None)
        print_notes(found.notes)
        by_path |= {image.path: image for image in found.images}
    images = list(by_path.values())
    if (support_hashes := file.support_hashes) is None:
        print_notes([f"{file.path} does not record its support images, so none are left out."])
    elif not (images := unseen_images(images, support_hashes)[0]):
        raise UserError(
            "The classifier was trained on all of these images, so they cannot test it. Give other "
            "images. `fsl inspect` shows its cross-validated accuracy."
        )
    return with_matched_labels(images, file.class_names)


def write_predictions(
    classifier: PathLike,
    groups: Iterable[list[str]],
    output: Path | None,
    workspace: Path | None,
    format: str | None,
    **options: Any,
) -> tuple[int, int]:
    """Write each line as it comes. Returns how many inputs there were, and how many failed.

    `options` are those of `predict`. `output` is written only if some image was classified.
    """
    file, format = ClassifierFile(classifier), format_for(output, format)
    rejects = options["reject"] or options["threshold"] is not None
    lines = PredictionLines(format, file.class_names, options["top_k"], rejects)
    if output:
        check_document(Workspace(workspace), output)
        if output.exists():
            groups = (_require_exist(group, output) for group in groups)
    tally, written, failed = Tally(file.class_names), 0, 0
    with ExitStack() as stack:
        stream = sys.stdout.buffer
        if output:
            draft = stack.enter_context(writing_document(Workspace(workspace), output))
            stream = stack.enter_context(draft.open("wb"))
        for prediction in _predictions(file, groups, **options):
            if prediction.error:
                failed += 1
                print_notes([prediction.error])
                continue
            text = ("" if written else lines.header()) + lines.line(prediction)
            stream.write(text.encode(errors="surrogateescape"))
            stream.flush()
            written += 1
            tally.add(prediction)
        if not (written or failed):
            raise UserError(
                "The pipe ended without a path, so the command before this one found no images "
                "or failed."
            )
        if not written:
            raise UserError("No image could be read, so nothing was written.")
    print_notes(tally.summary_lines("Accuracy"))
    return written + failed, failed


def _require_exist(paths: list[str], output: Path) -> list[str]:
    """A mistyped path must not replace a whole earlier output by a partial one."""
    if missing := [as_text(path) for path in paths if not Path(path).exists()]:
        raise UserError(f"There is no {short_list(missing)}, so {output} was left as it was.")
    return paths
