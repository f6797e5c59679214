"""`fsl adapt`: run a method on episodes, or fit it to the user's support set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from fslcli.errors import UserError
from fslcli.pipeline.classifiers import classifier_for
from fslcli.pipeline.held_out import report_held_out
from fslcli.pipeline.inputs import InputFlags, Inputs
from fslcli.pipeline.notes import print_notes
from fslcli.pipeline.results import results_for
from fslcli.pipeline.run import PathLike, Run, RunOptions, as_list
from fslcli.pipeline.settings import Config, resolve_method
from fslcli.report import quality
from fslcli.settings.base import Overrides, with_flags
from fslcli.settings.episodes import episode_flags


def adapt(
    source: PathLike | Sequence[PathLike] | None = None,
    *,
    method: Any = None,
    support: PathLike | None = None,
    unlabeled: PathLike | None = None,
    backbone: Any = None,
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
    """Run a method on episodes, and return the path of the results file.

    Features and labels are made if they are missing. With `support`, a folder or a table of
    labelled images, the result is a classifier file instead.

    `method` is a name, an estimator, or a `fit(task, settings)` function.
    """
    run = Run.of(**options)
    overrides = with_flags(settings, episode_flags(way, shot, queries, episodes, split, seed))
    flags = InputFlags(as_list(source), backbone, dataset, data, download, support, unlabeled)
    inputs = flags.find(run, overrides=overrides)
    config = resolve_method(inputs, method, preset, overrides)
    if inputs.is_support:
        return _make_classifier(inputs.for_method(config.method), config)
    run.check_output("results")
    return results_for(run, inputs.features(), config, inputs.labels).path


def _make_classifier(inputs: Inputs, config: Config) -> Path:
    method = config.method
    inputs.run.check_output("classifier")
    if inputs.support:
        if method.needs_teacher and "base" in method.needs and not inputs.support.pool:
            raise UserError(
                f"{config.name} also learns from images without labels. Give a folder of them "
                "with --unlabeled."
            )
        if inputs.support.pool and not method.needs_teacher:
            raise UserError(
                f"{config.name} makes no use of --unlabeled. Choose felmi or labelhalluc."
            )
    if inputs.backbone:
        spec, origin = inputs.backbone.spec, inputs.backbone.dataset
        trained = f", trained on {origin}" if origin else ""
        print_notes([f"Backbone: {inputs.backbone.title}{trained}, at {spec.size} px ({spec.fit})"])
    features = inputs.features(with_images=method.fine_tunes or method.needs_teacher)
    classifier = classifier_for(inputs.run, features, config, inputs.labels)
    print_notes(quality.summary_lines(classifier.info.report))
    if inputs.support:
        report_held_out(inputs.run, classifier, features, inputs.support.held_out)
    return classifier.path


def show_config(
    run: Run, flags: InputFlags, method: Any, preset: str | None, overrides: Overrides
) -> str:
    inputs = flags.find(run, required=False, overrides=overrides)
    return resolve_method(inputs, method, preset, overrides).to_toml()
