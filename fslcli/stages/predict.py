"""`fsl predict`: a classifier file and images to predictions, in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fslcli.data.folders import as_text, walk
from fslcli.errors import UserError
from fslcli.report.predictions import Prediction
from fslcli.runtime.threads import in_threads
from fslcli.stages.own_images import load_square
from fslcli.stages.run import PathLike, Run
from fslcli.store import backbones
from fslcli.store.hdf5 import File

if TYPE_CHECKING:
    from fslcli.methods.classifier import Classifier
    from fslcli.runtime.device import Runtime


def load_classifier(file: File, runtime: "Runtime") -> "Classifier":
    from fslcli.methods.classifier import Classifier

    if not file.intact:
        raise UserError(f"{file.path} was changed or damaged after fsl wrote it. Copy it or make it again.")
    return Classifier(backbones.load_encoder(file, runtime), file.read_group("head"), file.about["transform"])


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
    device: str = "auto",
    precision: str = "auto",
) -> Iterator[Prediction]:
    """A prediction for each image in these files and folders, in order. An unreadable one has only an `error`.

    With `reject`, an image less familiar than `threshold`, by default the classifier's own, gets the label None.
    """
    if top_k < 1:
        raise UserError(f"--top-k must be 1 or more, not {top_k}.")
    file = File(classifier, "classifier")
    least = threshold if threshold is not None else file.about["threshold"] if reject else -np.inf
    model = load_classifier(file, Run.of(device=device, precision=precision).runtime())
    paths = _files([images] if isinstance(images, str | Path) else images)
    return _stream(model, file.read_names("classes"), paths, top_k, least)


def _stream(
    model: "Classifier", classes: list[str], paths: Iterator[str | Prediction], top_k: int, least: float
) -> Iterator[Prediction]:
    import torch

    encoder = model.describer.encoder

    def load(path: str | Prediction) -> tuple[str, np.ndarray] | Prediction:
        if isinstance(path, Prediction):
            return path
        try:
            return path, load_square(path, encoder.spec)
        except UserError as error:
            return Prediction(path, error=str(error))

    loaded = in_threads(load, paths)
    while batch := list(islice(loaded, encoder.batch_size)):
        scored: Iterator[tuple[list[float], list[int], float]] = iter(())
        if pixels := [each[1] for each in batch if isinstance(each, tuple)]:
            with torch.inference_mode():
                probabilities, familiarity = model(torch.from_numpy(np.stack(pixels)).to(encoder.runtime.device))
            if not probabilities.isfinite().all():
                raise UserError("The classifier gave probabilities that are NaN. Try --precision float32.")
            best = probabilities.topk(min(top_k, len(classes)))
            scored = zip(best.values.tolist(), best.indices.tolist(), familiarity.tolist(), strict=True)
        for each in batch:
            if isinstance(each, Prediction):
                yield each
                continue
            shares, labels, familiar = next(scored)
            top = tuple((classes[label], share) for label, share in zip(labels, shares, strict=True))
            yield Prediction(each[0], top[0][0] if familiar >= least else None, top[0][1], familiar, top)
