"""What cross-validation said of a classifier's support images, as a page or as a table."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from fslcli.data.labels.labelled import LabelledImage
from fslcli.engine.classifier.patch_scores import LocalEvidence
from fslcli.errors import counted
from fslcli.pipeline.predict.model import Decision, decide
from fslcli.report.photos.predictions import Prediction
from fslcli.report.photos.quality import promise_lines
from fslcli.report.photos.sections import Findings
from fslcli.report.text import csv_line, spreadsheet_path, spreadsheet_text
from fslcli.store.kinds import ClassifierFile


def held_out_predictions(file: ClassifierFile) -> Iterator[Prediction]:
    """For each support image, under its stored name. One that was not tested has only `truth`."""
    classes, support, rule = file.class_names, file.support, file.rule
    local = LocalEvidence.of(file.head)
    probabilities, patches, hashes = support.held_out_probabilities, support.patches, support.hashes
    all_classes, nowhere = Decision(len(classes)), np.full((len(classes) + 1, 2), np.nan)
    scores = support.held_out_scores.tolist()
    rows = zip(support.names, support.labels, support.held_out, scores, strict=True)
    for row, (name, truth, guess, (probability, own, familiarity)) in enumerate(rows):
        if guess < 0:
            yield Prediction(name, truth=classes[truth])
            continue
        prediction = Prediction(
            None,
            classes[guess],
            probability,
            familiarity,
            unsure=probability < (rule.min_probability or 0),
        )
        if probabilities is not None:
            spots = local(patches[hashes[row]])[1] if local else nowhere
            prediction = decide(classes, probabilities[row], familiarity, spots, rule, all_classes)
        yield replace(prediction, path=name, truth=classes[truth], truth_probability=own)


def held_out_csv(file: ClassifierFile) -> Iterator[str]:
    classes = file.class_names if file.support.held_out_probabilities is not None else []
    columns = ["name", "truth", "label", "probability", "familiarity", "unsure"]
    yield csv_line([*columns, *(f"probability_of_{name}" for name in classes)])
    for row in held_out_predictions(file):
        if row.label is not None:
            names = (
                spreadsheet_path(row.path or ""),
                *map(spreadsheet_text, (row.truth or "", row.label)),
            )
            shares = map(dict(row.top).get, classes)
            yield csv_line([*names, row.probability, row.familiarity, row.unsure, *shares])


def support_findings(
    file: ClassifierFile, images: list[LabelledImage], hashes: list[str], threshold: float
) -> Findings:
    """The classifier holds no pixels, so `images` are matched to its rows by their `hashes`."""
    classes = file.class_names
    by_content: dict[str, dict[str, str]] = {}
    for image, content in zip(images, hashes, strict=True):
        by_content.setdefault(content, {}).setdefault(image.label, image.path)

    predictions, missing, moved = [], 0, 0
    for row, content in zip(held_out_predictions(file), file.support.hashes, strict=True):
        paths: Mapping[str, str] = by_content.get(content, {})
        missing += not paths
        moved += bool(paths) and row.truth not in paths and not paths.keys().isdisjoint(classes)
        path = paths.get(row.truth or "") or next(iter(paths.values()), f"{row.path} (missing)")
        predictions.append(replace(row, path=path))

    notes = list(promise_lines(file.info.report))
    if missing:
        notes.append(f"Not among the given files: {counted(missing, 'support photo')}.")
    if moved:
        notes.append(
            f"Moved to another class since: {counted(moved, 'photo')}. This page has the labels "
            "that the classifier learned. `fsl adapt CLASSIFIER --support FOLDER` corrects them."
        )
    return Findings(
        file.path.name,
        classes,
        predictions,
        threshold,
        support_report=file.info.report,
        notes=notes,
        rule=file.rule,
    )
