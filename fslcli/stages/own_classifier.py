"""`fsl adapt --support` and `fsl pseudolabel --support`: the user's own images to a classifier or to labels."""

from typing import Any

import numpy as np

from fslcli.errors import UserError
from fslcli.methods import METHODS
from fslcli.report.quality import describe
from fslcli.report.text import printable
from fslcli.runtime.progress import note
from fslcli.settings.base import Overrides, Settings, build, flatten, setting, values_of
from fslcli.settings.methods import LabelSettings, MethodSettings
from fslcli.stages.episodic import M, resolve
from fslcli.stages.run import Job, Run
from fslcli.store.features import FeatureSplit, dataset_of
from fslcli.store.hdf5 import Content, File

DEFAULT_PRESET = "fast"
MOST_TEACHER_ROWS = 250


class Checking(Settings):
    folds: int = setting(
        5, "Folds of the cross-validation that scores and calibrates the classifier; 0 for none.", ge=0, le=100
    )


def own_settings(
    model: type[M], owner: str, source: File | None, preset: str, given: Overrides, labels: np.ndarray | None = None
) -> M:
    """The settings for a support set, whose shape takes the place of an episode's."""
    if unused := [key for key in given if key.startswith("episode.") and key != "episode.seed"]:
        raise UserError(f"A support set has its own classes and images, so {unused[0]} does not apply. Leave it out.")
    if labels is None:
        labels = FeatureSplit(source, "novel").labels if source else np.arange(5).repeat(5)
    sizes = np.bincount(labels)
    suited: dict[str, Any] = {
        "teacher.rows": min(25 * max(len(sizes), 5), MOST_TEACHER_ROWS),
        "dc.neighbours": 1,
        "dc.power": 1.0,
        "dc.samples": min(750, 30_000 // len(sizes)),
    }
    own = values_of(model())
    shape = {
        "episode.way": len(sizes),
        "episode.shot": min(max(1, round(float(sizes.mean()))), 10_000),
        "episode.count": 1,
    }
    return resolve(
        model, owner, source, preset, shape | {key: value for key, value in suited.items() if key in own} | dict(given)
    )


def classifier_settings(
    name: str, source: File | None, preset: str, given: Overrides, labels: np.ndarray | None = None
) -> tuple[MethodSettings, Checking]:
    method, given = METHODS[name], flatten(given)
    checking = build(Checking, {"folds": given.pop("folds", 2 if method.fine_tunes else 5)})
    settings = own_settings(method.settings, name, source, preset, given, labels)
    if settings.transductive:
        raise UserError(
            f"{name} is transductive here: it needs its queries beforehand, so it cannot make a classifier."
        )
    return settings, checking


def own_labels(run: Run, features: File, preset: str, given: Overrides) -> File:
    settings = own_settings(LabelSettings, "pseudolabel", features, preset, given)

    def make(job: Job) -> Content:
        from fslcli.stages.own_task import OwnTask

        return OwnTask(run, features, settings, "teacher").labels_content()

    return run.produce(
        "labels", dataset_of(features), make, settings=values_of(settings), inputs={"features": features}
    )


def classifier_for(run: Run, features: File, name: str, preset: str, given: Overrides, labels: File | None) -> File:
    own = values_of(METHODS[name].settings())
    if not METHODS[name].taught:
        labels = None
    taught = {key: value for key, value in labels.settings.items() if key in own} if labels else {}
    inherited = {key: value for key, value in taught.items() if key == "episode.seed" or not key.startswith("episode.")}
    settings, checking = classifier_settings(name, features, preset, inherited | flatten(given))
    values = values_of(settings)
    if any(values[key] != value for key, value in inherited.items() if not key.startswith("filter.")):
        labels = None  # The stored teacher is not the one asked for.

    def make(job: Job) -> Content:
        from fslcli.stages.own_task import OwnTask

        return OwnTask(run, features, settings, name, labels).classifier_content(checking.folds)

    label = f"{dataset_of(features)}-{name}"
    file = run.produce(
        "classifier", label, make, settings=values | values_of(checking), inputs={"features": features}, also=name
    )
    for line in describe(file.about["report"]):
        note(printable(line))
    return file
