"""`fsl pseudolabel`: features to a labels file, with each episode's teacher and the base images that it keeps."""

from collections.abc import Callable
from pathlib import Path
from typing import Unpack

from fslcli.errors import UserError
from fslcli.settings.base import Overrides, values_of, with_flags
from fslcli.settings.episodes import episode_flags
from fslcli.settings.methods import LabelSettings
from fslcli.stages.chunks import Chunk
from fslcli.stages.episodic import Plan, evaluated_split, resolve, run_episodes
from fslcli.stages.extract_features import Data, features_for
from fslcli.stages.lineage import find_source
from fslcli.stages.own_classifier import DEFAULT_PRESET, own_labels, own_settings
from fslcli.stages.own_images import own_features
from fslcli.stages.run import Job, PathLike, Run, RunOptions
from fslcli.store import backbones
from fslcli.store.features import FeatureSplit, dataset_of
from fslcli.store.hdf5 import Content, File

CHUNK_LOGITS = 2**25


def pseudolabel(
    source: PathLike | None = None,
    *,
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
    csv: PathLike | None = None,
    csv_episode: int = 0,
    **options: Unpack[RunOptions],
) -> Path:
    """Fit each episode's teacher, and return the path of the labels file. `csv` gets one episode's soft labels."""
    run = Run.of(**options)
    given = with_flags(settings, episode_flags(way, shot, queries, episodes, split, seed))
    preset = preset or (DEFAULT_PRESET if support else "paper")
    resolve(LabelSettings, "pseudolabel", None, preset, given)  # A mistyped setting should not wait for extraction.
    if support or unlabeled:
        if not (support and unlabeled) or dataset:
            raise UserError("To label your own images, give both --support and --unlabeled, and no --dataset.")
        own_settings(LabelSettings, "pseudolabel", None, preset, given)
        labels = own_labels(
            run, own_features(run, source, backbone, support, unlabeled, with_images=True), preset, given
        )
    else:
        start = find_source(run, source, dataset, backbone, "backbone", "features")
        features = features_for(run, start, Data(dataset, data, download), named=bool(source))
        labels = labels_for(run, features, resolve(LabelSettings, "pseudolabel", features, preset, given))
    if csv:
        from fslcli.stages.soft_labels import write_soft_labels

        write_soft_labels(run, labels, csv_episode, Path(csv))
    return labels.path


def require_images(features: File, who: str) -> None:
    if "backbone" not in features.inputs:
        raise UserError(
            f"{who} needs the images and their backbone, and {features.path} holds imported features only. "
            "Import the checkpoint with `fsl import` and start from that, or choose a probe such as firth or dc."
        )


def labels_for(run: Run, features: File, settings: LabelSettings) -> File:
    require_images(features, "A teacher")

    def prepare() -> Plan:
        from fslcli.data.chance import Chance
        from fslcli.methods import teacher
        from fslcli.stages.evaluation import Evaluation

        evaluation = Evaluation(run, features, settings)
        encoder, base, images = evaluation.encoder, evaluation.base, evaluation.images
        assert base

        def compute(numbers: range, advance: Callable[[float], None]) -> Chunk:
            episodes, chance = evaluation.sampler.draw(numbers), Chance(settings.episode.seed, numbers)
            support = evaluation.tensor(images[episodes.support])
            head = teacher.train(encoder, support, evaluation.sampler.support_classes, chance, settings)
            kept = teacher.kept(teacher.entropy(teacher.pseudolabel(head, base)), settings.filter)
            chunk = evaluation.outcome(numbers, episodes, evaluation.score(head, episodes.query))
            advance(len(numbers))
            return chunk | teacher.as_arrays(head, kept) | {"episode_classes": episodes.classes}

        rows = max(settings.teacher.rows, settings.episode.way * settings.episode.shot)
        size = min(16 * encoder.batch_size // rows, CHUNK_LOGITS // (settings.episode.way * len(base.features)))
        return Plan(compute, max(1, size))

    def make(job: Job) -> Content:
        split = evaluated_split(features, settings)
        FeatureSplit(features, "base").require("A teacher labels the base images, so extract a data set that has them.")
        names = ["support", "query", "episode_classes", "teacher/weight", "teacher/bias", "kept"]
        arrays = run_episodes(run, job, "labels", "Fitting teachers", settings.episode.count, names, prepare)
        about = {"dataset": dataset_of(features), "backbone": backbones.description(features)}
        return Content({**arrays, "classes": split.classes}, about, run.runtime().describe())

    label = f"{dataset_of(features)}-{settings.episode.label}"
    return run.produce("labels", label, make, settings=values_of(settings), inputs={"features": features})
