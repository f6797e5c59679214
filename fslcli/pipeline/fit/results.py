"""Results files: a method's predictions on a data set's episodes."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fslcli.errors import UserError
from fslcli.methods import METHODS, canonical_name
from fslcli.pipeline.datasets.dependencies import tracking
from fslcli.pipeline.datasets.features import (
    NO_BASE_CAVEAT,
    POOL_CAVEAT,
    TRAINING_PART_CAVEAT,
    require_images,
)
from fslcli.pipeline.fit.episodes import CONFIDENCE, evaluated_split, run_episodes
from fslcli.pipeline.fit.labels import Teachers
from fslcli.pipeline.fit.learners import load_learner
from fslcli.pipeline.request.settings import Config
from fslcli.pipeline.run import Run
from fslcli.runtime.progress import note
from fslcli.settings.base import build
from fslcli.store.file import File, digest
from fslcli.store.info import ResultsInfo
from fslcli.store.kinds import FeaturesFile, LabelsFile, ResultsFile
from fslcli.store.writing import Arrays, Content

if TYPE_CHECKING:
    from fslcli.engine.evaluation import Evaluation

EPISODE_ARRAYS = ["support", "query", "predicted", "truth"]
POOLED_NOTE = (
    "The training and test parts of {} are pooled, and episodes draw from both. "
    "--way all keeps them apart."
)


def results_for(
    run: Run, features: FeaturesFile, config: Config, labels: LabelsFile | None = None
) -> ResultsFile:
    """`labels` supplies the teachers, if it holds the ones that `config` asks for."""
    method, episode = config.method, config.settings.episode
    if method.needs_pixels:
        require_images(features, config.name)
    teachers = Teachers.of(run, features, config, labels) if method.needs_teacher else None
    caveats = features.caveats
    if "base" not in method.needs:
        caveats = [caveat for caveat in caveats if caveat != NO_BASE_CAVEAT]
    if not {"base", "base_classes"} & method.needs:
        caveats = [
            one for one in caveats if not one.startswith((POOL_CAVEAT, TRAINING_PART_CAVEAT))
        ]
    elif TRAINING_PART_CAVEAT in caveats and not episode.fixed_split:
        raise UserError(
            f"The base images include training images of {features.info.dataset}, which these "
            "episodes also draw their queries from. Add --way all, or give base_images "
            "another folder."
        )

    def make(scratch: Path) -> Content:
        split, more_inputs = evaluated_split(features, config.settings), dict[str, File]()

        if split.parts is not None and not episode.fixed_split:
            note(POOLED_NOTE.format(features.info.dataset))

        def load() -> tuple["Evaluation", np.ndarray]:
            if not teachers:
                return load_evaluation(run, features, config, None), np.zeros(episode.count)
            more_inputs["labels"] = file = teachers.file()
            return load_evaluation(run, features, config, file), file.seconds

        could_be_quicker = method.has_fast_preset and config.preset != "fast"
        shortcut = "--preset fast is many times quicker." if could_be_quicker else ""
        names = EPISODE_ARRAYS + [CONFIDENCE] * (method.scores != "choices")
        episodes, provenance = run_episodes(run, entry, scratch, config.name, names, load, shortcut)
        arrays: Arrays = {"classes": split.class_names, **episodes}
        if teachers and teachers.given:
            more_inputs["labels"] = teachers.given
        parts = [split.parts.tolist()] if episode.fixed_split and split.parts is not None else []
        info = ResultsInfo(
            method=config.name,
            transductive=method.is_transductive(config.settings),
            dataset=features.info.dataset,
            complete=features.info.complete,
            views=features.info.views,
            backbone=features.backbone,
            episodes=digest(split.identity, episode.identity(), *parts),
            caveats=caveats,
            origin=features.info.origin,
            teachers=teachers.identity if teachers else None,
        )
        provenance |= {"preset": config.preset} | ({"code": code} if code else {})
        return Content(arrays, info, provenance, more_inputs)

    label = f"{features.info.dataset}-{config.name}-{episode.label}"
    with tracking(run.workspace, method.user_code, method.code_hash, run.force) as code:
        identity = f"{config.name} {code}" if code else config.name
        extra = [identity, teachers.identity] if teachers else identity
        entry = run.entry(
            ResultsFile, label, config.settings, {"features": features}, extra, method.revision
        )
        return run.get_or_make(entry, make)


def load_evaluation(
    run: Run, features: FeaturesFile, config: Config, labels: LabelsFile | None
) -> "Evaluation":
    from fslcli.engine.evaluation import Evaluation

    learner, tasks = load_learner(run, features, config, fits_teachers=False)
    return Evaluation(learner, tasks, labels.read_teachers if labels else None)


def evaluation_of(run: Run, results: ResultsFile) -> "Evaluation":
    """The evaluation that made a results file, ready to run one of its episodes again."""
    features = run.workspace.input_of(results, "features", FeaturesFile)
    name = canonical_name(results.info.method)  # A file may name only built-in methods.
    config = Config(name, METHODS[name], build(METHODS[name].settings_class(), results.settings))
    if not config.method.needs_teacher:
        return load_evaluation(run, features, config, None)
    teachers = Teachers.of(
        run, features, config, run.workspace.find_input(results, "labels", LabelsFile)
    )
    if results.info.teachers not in (None, teachers.identity):
        raise UserError(
            f"The labels file that {results.path} was made from is gone or changed, and this "
            "device and precision would give other teachers. Put it back, or run `fsl adapt` again."
        )
    return load_evaluation(run, features, config, teachers.file())
