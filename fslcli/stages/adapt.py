"""`fsl adapt`: a method on episodes to a results file, or on a support set to a classifier file."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from fslcli.errors import UserError
from fslcli.methods import METHODS, method_named
from fslcli.settings.base import Overrides, build, values_of, with_flags
from fslcli.settings.episodes import episode_flags
from fslcli.settings.methods import LabelSettings, MethodSettings
from fslcli.stages import own_classifier
from fslcli.stages.episodic import Plan, evaluated_split, resolve, run_episodes
from fslcli.stages.extract_features import Data, features_for
from fslcli.stages.lineage import find_source, made_from, only
from fslcli.stages.own_images import own_features
from fslcli.stages.pseudolabel import labels_for, require_images
from fslcli.stages.run import Job, PathLike, Run, RunOptions
from fslcli.store import backbones
from fslcli.store.features import dataset_of
from fslcli.store.hdf5 import Content, File, digest

if TYPE_CHECKING:
    from fslcli.stages.evaluation import Tuning

SOURCE_KINDS = ("backbone", "features", "labels")


def default_method(has_labels: bool, has_support: bool) -> str:
    return "felmi" if has_labels else "auto" if has_support else "logistic"


def adapt(
    source: PathLike | Sequence[PathLike] | None = None,
    *,
    method: str | None = None,
    support: PathLike | None = None,
    unlabeled: PathLike | None = None,
    backbone: str | None = None,
    dataset: PathLike | None = None,
    data: PathLike | None = None,
    download: bool = False,
    way: int | None = None,
    shot: int | None = None,
    queries: int | None = None,
    episodes: int | None = None,
    split: str | None = None,
    seed: int | None = None,
    preset: str | None = None,
    settings: Overrides | None = None,
    **options: Unpack[RunOptions],
) -> Path:
    """Run a method on episodes, and return the path of the results file. Features and labels are made if lacking.

    With `support`, a folder or a CSV file of labelled images, the result is a classifier file instead.
    """
    run = Run.of(**options)
    given = with_flags(settings, episode_flags(way, shot, queries, episodes, split, seed))
    path = _latest(run, [source] if isinstance(source, str | Path) else list(source or ()))
    given_labels = File(path) if path and File(path).kind == "labels" else None
    name = method_named(method or default_method(bool(given_labels or unlabeled), bool(support)))[0]
    if support or unlabeled or (given_labels and given_labels.about.get("own")):
        if dataset or (unlabeled and not support):
            raise UserError("For a classifier of your own, give --support, perhaps --unlabeled, and no --dataset.")
        return _classifier(
            run, path, backbone, support, unlabeled, name, preset or own_classifier.DEFAULT_PRESET, given
        )

    preset = preset or "paper"
    resolve(METHODS[name].settings, name, None, preset, given)  # A mistyped setting should not wait for extraction.
    run.check_output("results")
    start = find_source(run, path, dataset, backbone, *SOURCE_KINDS)
    features = features_for(run, start, Data(dataset, data, download), named=bool(path))

    labels = start if start.kind == "labels" and dataset_of(start) == dataset_of(features) else None
    if not path and METHODS[name].taught and not any(key.startswith("episode.") for key in given):
        earlier = made_from(run.workspace.files("labels"), "features", features)
        labels = only(earlier, "labels files", "Name one as the argument, or give --shot") if earlier else None
    return results_for(run, features, name, settings_for(name, features, labels, preset, given), labels).path


def _classifier(
    run: Run,
    source: PathLike | None,
    backbone: str | None,
    support: PathLike | None,
    unlabeled: PathLike | None,
    name: str,
    preset: str,
    given: Overrides,
) -> Path:
    """From `support`, or without it from the labels file `source`."""
    method, labels = METHODS[name], None
    own_classifier.classifier_settings(name, None, preset, given)
    run.check_output("classifier")
    if not support:
        labels = find_source(run, source, None, backbone, "labels")
        features = run.workspace.input_of(labels, "features")
    elif method.taught and method.fine_tunes and not unlabeled:
        raise UserError(f"{name} learns from images without labels too. Give a folder of them with --unlabeled.")
    elif unlabeled and not method.taught:
        raise UserError(f"{name} makes no use of --unlabeled. Choose felmi or labelhalluc.")
    else:
        features = own_features(
            run, source, backbone, support, unlabeled, with_images=method.fine_tunes or method.taught
        )
    return own_classifier.classifier_for(run, features, name, preset, given, labels).path


def _latest(run: Run, paths: list[PathLike]) -> PathLike | None:
    """Of several files, the one furthest down their one lineage."""
    if not paths:
        return None
    *earlier, last = sorted(
        (File(path, *SOURCE_KINDS) for path in paths), key=lambda file: SOURCE_KINDS.index(file.kind)
    )
    for other in earlier:
        ancestor = last
        while (
            ancestor.kind != other.kind
            and (role := SOURCE_KINDS[SOURCE_KINDS.index(ancestor.kind) - 1]) in ancestor.inputs
        ):
            ancestor = run.workspace.input_of(ancestor, role)
        if ancestor.fingerprint != other.fingerprint:
            if other.kind == last.kind:
                raise UserError(
                    f"adapt takes one {last.kind} file, and got {other.path} and {last.path}. Use `fsl benchmark`."
                )
            stage = "pseudolabel" if last.kind == "labels" else "extract-features"
            raise UserError(
                f"The {last.kind} in {last.path} were made from another {other.kind} file than {other.path}. "
                f"Give just one of the two, or run `fsl {stage} {other.path}`."
            )
    return last.path


def settings_for(
    name: str, source: File | None, labels: File | None, preset: str, given: Overrides, dataset: str = ""
) -> MethodSettings:
    """A labels file's settings hold for what is made from it; only the number of episodes and the filter may differ."""
    model = METHODS[name].settings
    own = values_of(model())
    inherited = {key: value for key, value in labels.settings.items() if key in own} if labels else {}
    settings = resolve(model, name, source, preset, inherited | dict(given), dataset)
    for key, value in values_of(settings).items():
        if labels and key.startswith(("episode.", "teacher.")) and key != "episode.count" and value != inherited[key]:
            raise UserError(
                f"{labels.path} was made with {key} = {inherited[key]}, not {value}. "
                "Give that to `fsl pseudolabel`, or start from the features."
            )
    return settings


def _teachers(run: Run, features: File, settings: MethodSettings, given: File | None) -> File:
    """The labels file for these settings. The filter is applied anew in adaptation, so its setting does not matter."""
    wanted = {
        key: value for key, value in values_of(settings).items() if key.startswith(("episode.", "teacher.", "augment."))
    }
    count = wanted.pop("episode.count")
    if given and wanted.items() <= given.settings.items() and given.settings["episode.count"] >= count:
        return given
    return labels_for(
        run.inner, features, resolve(LabelSettings, "", features, "paper", wanted | {"episode.count": count})
    )


def results_for(
    run: Run, features: File, name: str, settings: MethodSettings, given_labels: File | None = None
) -> File:
    method = METHODS[name]
    if method.fine_tunes or method.taught:
        require_images(features, name)
    if given_labels:
        run.check_output("results", given_labels)

    def prepare() -> Plan:
        from fslcli.stages.evaluation import Probing, Tuning

        labels = _teachers(run, features, settings, given_labels) if method.taught else None
        if method.fine_tunes:
            return Plan(Tuning(run, features, settings, labels, method).compute)
        probing = Probing(run, features, settings, labels)
        return Plan(partial(probing.compute, method.load()), probing.chunk_size, probing.lanes)

    def make(job: Job) -> Content:
        split, episode = evaluated_split(features, settings), settings.episode
        names = ["support", "query", "predicted", "truth"]
        arrays = run_episodes(run, job, "results", name, episode.count, names, prepare)
        about: dict[str, Any] = {
            "method": name,
            "transductive": settings.transductive,
            "dataset": dataset_of(features),
            "complete": features.about.get("complete", False),
            "views": features.about.get("views", 1),
            "backbone": backbones.description(features),
            "episodes": digest(split.identity, episode.model_dump(exclude={"count"})),
        }
        return Content({**arrays, "classes": split.classes}, about, run.runtime().describe())

    # Labels are not among the inputs: they follow from the features and the settings, and more episodes lengthen them.
    label = f"{dataset_of(features)}-{name}-{settings.episode.label}"
    return run.produce("results", label, make, settings=values_of(settings), inputs={"features": features}, also=name)


def tuning_of(run: Run, results: File) -> "Tuning":
    """The evaluation that made a results file, ready to run one of its episodes again."""
    from fslcli.stages.evaluation import Tuning

    method, features = METHODS[results.about["method"]], run.workspace.input_of(results, "features")
    settings = build(method.settings, results.settings)
    return Tuning(run, features, settings, _teachers(run, features, settings, None) if method.taught else None, method)
