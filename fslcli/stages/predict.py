"""`fsl predict`: a classifier file and images to predictions, a report or sorted folders."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import IO

from fslcli.data.images.folders import REJECTED_FOLDER, as_text
from fslcli.data.labels.labelled import LabelledImage, read_labelled
from fslcli.data.labels.photos import content_hashes
from fslcli.errors import UserError, counted, short_list
from fslcli.pipeline.predict.examples import Examples
from fslcli.pipeline.predict.extractors import run_for_few_images
from fslcli.pipeline.predict.model import Decision, Model
from fslcli.pipeline.predict.queries import Images, as_inputs, single_images, with_matched_labels
from fslcli.pipeline.predict.seen import unseen_images
from fslcli.pipeline.predict.support_predictions import support_findings
from fslcli.pipeline.run import PathLike, Run
from fslcli.report.photos import quality
from fslcli.report.photos.predictions import Prediction, PredictionLines, Tally, format_for
from fslcli.report.photos.sections import MAX_CHOICES, Findings
from fslcli.runtime.progress import print_notes, progress
from fslcli.settings.base import Overrides, build
from fslcli.settings.images import TableSettings
from fslcli.store.documents import check_document, writing_document
from fslcli.store.exported import open_classifier
from fslcli.store.kinds import ClassifierFile
from fslcli.store.sorting import SortedFolder

PATH_ARGUMENTS = ("sort_into", "data", "output")
MAX_REJECTED_SHARE = 0.5
NOTHING_READ = "No image could be read, so nothing was written."
NOTHING_GIVEN = (
    "The pipe ended without a path, so the command before this one found no images or failed."
)


def predict(
    classifier: PathLike,
    images: Images,
    *,
    top_k: int = 1,
    reject: bool = False,
    threshold: float | None = None,
    evaluate: bool = False,
    label_next: int | None = None,
    sort_into: PathLike | None = None,
    link: bool = False,
    data: PathLike | None = None,
    settings: Overrides | None = None,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Iterator[Prediction]:
    """A prediction for each image, in order. `fslcli.load` suits repeated calls.

    `classifier` may be an .onnx export.
    `images` are files, folders, encoded bytes, PIL images, arrays or tensors. An unreadable one
    gets only an `error`. With `reject`, an image that is less familiar than `threshold`, by default
    the classifier's own, is `rejected` and gets no label.

    With `evaluate`, `images` are class folders or tables, each prediction has its `truth`, and the
    support images are left out. `data` and `settings` say how to read a table. With `label_next`,
    only so many images are returned: those whose labels would help most.

    Predictions are made as they are asked for, unless `output` or `sort_into` must be written.
    """
    arguments = {name: value for name, value in locals().items() if name != "images"}
    arguments |= {name: Path(arguments[name]) for name in PATH_ARGUMENTS if arguments[name]}
    job = _Job(Request(**arguments))
    if output:
        return iter(list(job.written([images])))
    predictions = job.predictions([images])
    return iter(list(predictions)) if sort_into else predictions


@dataclass(frozen=True)
class Request:
    """The arguments of `predict`, apart from the images."""

    classifier: PathLike
    top_k: int
    reject: bool
    threshold: float | None
    evaluate: bool
    label_next: int | None
    sort_into: Path | None
    link: bool
    data: Path | None
    settings: Overrides | None
    output: Path | None
    workspace: PathLike | None
    device: str
    precision: str
    format: str | None = None

    def __post_init__(self) -> None:
        if (self.data or self.settings) and not self.evaluate:
            raise UserError("--data and --set are for reading a table of labels. Add --evaluate.")
        if self.link and not self.sort_into:
            raise UserError("--link says how to fill the folder of --sort-into. Add that flag.")
        if self.label_next is not None and self.evaluate:
            raise UserError("--label-next is for images without labels. Leave out --evaluate.")


def write_predictions(request: Request, groups: Iterable[list[str]]) -> tuple[int, int]:
    """Write to -o or standard output. Returns how many inputs there were, and how many failed."""
    job = _Job(request)
    if request.threshold is not None and not request.reject:
        _check_threshold(job.report, request.threshold)
    if isinstance(groups, list) and job.stored and not request.evaluate:
        job.run = run_for_few_images(job.run, job.stored, chain.from_iterable(groups))
    if request.output and request.output.exists():
        groups = (_require_exist(group, request.output) for group in groups)
    for _ in job.written(groups):
        pass
    return job.classified + len(job.errors), len(job.errors)


def _check_threshold(report: quality.Report, threshold: float) -> None:
    """--threshold 0.95 is easily taken for a probability."""
    meaning = (
        "--threshold is a familiarity, and not a probability. To set aside the photos whose label "
        "is in doubt, use `fsl adapt CLASSIFIER --max-error 0.05`."
    )
    if (share := quality.share_rejected(report, threshold) or 0) > MAX_REJECTED_SHARE:
        raise UserError(
            f"{meaning} {threshold:g} would reject {share:.0%} of the classifier's own photos. If "
            "you do mean that, add --reject."
        )
    print_notes([meaning])


def _require_exist(paths: list[str], output: Path) -> list[str]:
    """A mistyped path must not replace a whole earlier output by a partial one."""
    if missing := [as_text(path) for path in paths if not Path(path).exists()]:
        raise UserError(f"There is no {short_list(missing)}, so {output} was left as it was.")
    return paths


class _Job:
    """One command. Each of the `groups` of images is answered before the next is asked for."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.file = open_classifier(request.classifier)
        self.classes = self.file.class_names
        self.stored = self.file if isinstance(self.file, ClassifierFile) else None
        self.report = self.stored.info.report if self.stored else {}
        self.format = format_for(request.output, request.format)
        self.decision = Decision.of(
            self.file, self.classes, request.top_k, request.reject, request.threshold
        )
        if self.format == "html":
            # A curve of recall needs its class's probability for every photo.
            top_k = len(self.classes) if self.file.rule.cutoffs else MAX_CHOICES
            self.decision = replace(self.decision, top_k=max(request.top_k, top_k))
        self.examples = Examples(self.file)
        self.columns = build(TableSettings, request.settings, owner="predict")
        self.run = Run.of(
            workspace=request.workspace, device=request.device, precision=request.precision
        )
        if request.output:
            check_document(self.run.workspace, request.output)
        self.folder = None
        if request.sort_into:
            self.folder = SortedFolder(request.sort_into, self.classes, request.link)
        self.rejects = self.decision.threshold is not None
        chosen = self.decision.threshold
        self.threshold = self.file.threshold if chosen is None else chosen
        """What counts as unfamiliar, whether or not such images are rejected."""
        self.classified = 0
        self.errors: list[str] = []
        self.notes: list[str] = []
        self.support: Findings | None = None
        """Set if the images to evaluate on turn out to be the classifier's support set."""

    @cached_property
    def model(self) -> Model:
        return Model(self.file, self.run, remembers=True)

    def predictions(self, groups: Iterable[Images]) -> Iterator[Prediction]:
        if self.rejects:
            print_notes([quality.rejection_line(self.report, self.threshold)])
        if self.request.evaluate:
            predictions = self._evaluated(groups)
        elif self.request.label_next is not None:
            predictions = self._to_label(groups, self.request.label_next)
        else:
            predictions = (
                scored.prediction
                for group in groups
                for scored in self.model.score(
                    single_images(group, self.request.sort_into), self.decision
                )
            )
        return self._sorted(predictions, self.folder) if self.folder else predictions

    def written(self, groups: Iterable[Images]) -> Iterator[Prediction]:
        """Write each line as it comes, or the page at the end. -o needs some classified image."""
        tally = Tally(self.classes)
        lines = PredictionLines(
            self.format,
            self.classes,
            self.decision.top_k,
            self.rejects,
            self.request.evaluate,
            self.file.rule.min_probability is not None,
        )
        header, kept = lines.header(), []
        with self._stream() as stream:
            for prediction in self._shown_in_progress(self.predictions(groups)):
                yield replace(prediction, top=prediction.top[: self.request.top_k])
                if prediction.error:
                    self.errors.append(prediction.error)
                    print_notes([prediction.error])
                    continue
                self.classified += 1
                tally.add(prediction)
                if self.format == "html":
                    kept.append(_with_file(prediction, "A report"))
                    self.examples.consider(prediction)
                    continue
                stream.write((header + lines.line(prediction)).encode(errors="surrogateescape"))
                stream.flush()
                header = ""
            if not (self.classified or self.support):
                raise UserError(NOTHING_READ if self.errors else NOTHING_GIVEN)
            if self.format == "html":
                stream.write(self._page(kept).encode(errors="replace"))
                stream.flush()
        print_notes(tally.summary_lines("Accuracy"))

    @contextmanager
    def _stream(self) -> Iterator[IO[bytes]]:
        if not self.request.output:
            yield sys.stdout.buffer
            return
        with (
            writing_document(self.run.workspace, self.request.output) as draft,
            draft.open("wb") as stream,
        ):
            yield stream

    def _shown_in_progress(self, predictions: Iterator[Prediction]) -> Iterator[Prediction]:
        """Rows on standard output show the progress themselves."""
        if not self.request.output or self.request.label_next or self.support:
            yield from predictions
            return
        with progress("Predicting", None, "image") as advance:
            for prediction in predictions:
                advance(1)
                yield prediction

    def _evaluated(self, groups: Iterable[Images]) -> Iterator[Prediction]:
        images = self._labelled_images(groups)
        hashes = list(content_hashes(image.path for image in images))
        if self.stored and hashes and set(self.stored.support.hashes).issuperset(hashes):
            return self._own_support(self.stored, images, hashes)
        images, notes = unseen_images(self.model, with_matched_labels(images, self.classes), hashes)
        self.notes += notes
        print_notes(self.notes)
        if notes and not images:
            raise UserError(
                "These are all photos that the classifier was trained on, or copies of them, so "
                "they cannot test it. Give other images."
            )
        return self.model.evaluate(images, self.decision)

    def _labelled_images(self, groups: Iterable[Images]) -> list[LabelledImage]:
        by_path: dict[str, LabelledImage] = {}
        for source in chain.from_iterable(map(as_inputs, groups)):
            if not isinstance(source, str | Path):
                raise UserError("Evaluating takes class folders or tables, which have the labels.")
            found = read_labelled(Path(source), self.columns, self.request.data, known=self.classes)
            print_notes(found.notes)
            by_path |= {image.path: image for image in found.images}
        return list(by_path.values())

    def _own_support(
        self, file: ClassifierFile, images: list[LabelledImage], hashes: list[str]
    ) -> Iterator[Prediction]:
        """Support images cannot test the classifier, so a page shows their cross-validation."""
        if self.format != "html" or self.folder:
            raise UserError(
                "The classifier was trained on all of these images, so they cannot test it. Give "
                "other images, or see how each did in cross-validation with -o report.html alone."
            )
        self.support = support_findings(file, images, hashes, self.threshold)
        print_notes(["These are support images, so the page shows their cross-validation."])
        return iter(())

    def _to_label(self, groups: Iterable[Images], count: int) -> Iterator[Prediction]:
        images = chain.from_iterable(
            single_images(group, self.request.sort_into) for group in groups
        )
        with progress("Predicting", None, "image") as advance:

            def on_scored(prediction: Prediction) -> None:
                self.examples.consider(prediction)
                advance(1)

            choice = self.model.choose_to_label(images, count, self.decision, on_scored)
        # The images that were not chosen count as inputs too.
        self.classified += choice.readable - len(choice.chosen)
        self.notes += choice.notes
        print_notes(choice.notes)
        yield from choice.chosen
        yield from choice.unreadable

    def _sorted(
        self, predictions: Iterator[Prediction], folder: SortedFolder
    ) -> Iterator[Prediction]:
        unfamiliar = 0
        with folder.filling():
            for prediction in predictions:
                if not prediction.error:
                    folder.add(
                        str(_with_file(prediction, "Sorting").path),
                        prediction.label,
                        prediction.unsure,
                    )
                    unfamiliar += (prediction.familiarity or 0) < self.threshold
                yield prediction
        print_notes(folder.notes())
        if unfamiliar and not self.rejects and not self.request.label_next:
            count = counted(unfamiliar, "image")
            print_notes([f"--reject would have put {count} into {REJECTED_FOLDER}/."])

    def _page(self, predictions: list[Prediction]) -> str:
        from fslcli.report.photos.page import photo_page

        findings = self.support or Findings(
            self.file.path.name,
            self.classes,
            predictions,
            self.threshold,
            self.rejects,
            self.errors,
            is_label_queue=self.request.label_next is not None,
            notes=self.notes,
            rule=self.file.rule,
        )
        return photo_page(
            findings, self.file.backbone.spec, self.file.backbone.decoding, self.examples.of_class
        )


def _with_file(prediction: Prediction, purpose: str) -> Prediction:
    if prediction.path is None:
        raise UserError(f"{purpose} needs image files, and these images are in memory.")
    return prediction
