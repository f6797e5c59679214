"""`fsl pretrain`: train a backbone on a data set's base classes."""

from pathlib import Path
from typing import Unpack

from fslcli.pipeline.images import Dataset
from fslcli.pipeline.pretraining import pretrained_backbone
from fslcli.pipeline.run import PathLike, Run, RunOptions
from fslcli.settings.base import Overrides, with_flags
from fslcli.settings.pretraining import PretrainSettings, resolve_pretraining


def pretrain(
    dataset: PathLike = "glyphs",
    *,
    data: PathLike | None = None,
    download: bool = False,
    backbone: str | None = None,
    recipe: str | None = None,
    preset: str = "paper",
    epochs: int | None = None,
    seed: int | None = None,
    settings: Overrides | None = None,
    **options: Unpack[RunOptions],
) -> Path:
    """Train a backbone on a data set's base classes, and return the path of its file."""
    run = Run.of(**options)
    run.check_output("backbone")
    resolved = pretrain_settings(dataset, backbone, recipe, preset, epochs, seed, settings)
    return pretrained_backbone(run, Dataset.of(dataset, data, download), resolved).path


def pretrain_settings(
    dataset: PathLike,
    backbone: str | None,
    recipe: str | None,
    preset: str,
    epochs: int | None,
    seed: int | None,
    overrides: Overrides | None,
) -> PretrainSettings:
    chosen = Dataset.of(dataset)
    chosen.require_exists()
    flags = {"backbone.name": backbone, "recipe": recipe, "epochs": epochs, "seed": seed}
    return resolve_pretraining(chosen.name, preset, with_flags(overrides, flags))
