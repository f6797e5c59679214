"""`fsl import`: read another tool's features or checkpoint."""

from pathlib import Path
from typing import Unpack

from fslcli.data.folders import as_text
from fslcli.errors import UserError
from fslcli.pipeline.images import Dataset
from fslcli.pipeline.imports import (
    checkpoint_spec,
    imported_backbone,
    imported_features,
    is_checkpoint,
)
from fslcli.pipeline.run import PathLike, Run, RunOptions
from fslcli.settings.base import Overrides, as_toml, flatten
from fslcli.settings.images import SPLITS
from fslcli.store.foreign import read_checkpoint


def import_file(
    file: PathLike | None = None,
    *,
    base: PathLike | None = None,
    val: PathLike | None = None,
    novel: PathLike | None = None,
    labels: PathLike | None = None,
    base_labels: PathLike | None = None,
    val_labels: PathLike | None = None,
    dataset: str | None = None,
    settings: Overrides | None = None,
    **options: Unpack[RunOptions],
) -> Path:
    """Read a checkpoint as a backbone file, or features as a features file, and return its path.

    `labels`, `base_labels` and `val_labels` are for features that are stored without their labels.
    """
    run, overrides = Run.of(**options), flatten(settings)
    chosen = Dataset.of(dataset) if dataset else None
    splits = _by_split(base, val, novel or file)
    label_files = _by_split(base_labels, val_labels, labels)
    if not splits or (file and novel):
        raise UserError(
            "Give one file, or name the splits' features with --base, --val and --novel."
        )
    if spare := sorted(label_files.keys() - splits.keys()):
        raise UserError(f"There are labels for the {spare[0]} split. Add --{spare[0]} FEATURES.")
    if file and not labels and is_checkpoint(run, Path(file), chosen, overrides):
        if len(splits) > 1:
            raise UserError(
                f"{file} is a checkpoint, and --base and --val are for features. "
                "Import them separately."
            )
        if not chosen:
            raise UserError(
                "A checkpoint does not say what it was trained on. Add --dataset, such as "
                "--dataset mini."
            )
        return imported_backbone(run, Path(file), chosen, overrides).path
    if overrides:
        raise UserError(
            "Settings are for a checkpoint's preprocessing, and features have none. "
            "Leave out --set."
        )
    name = chosen.name if chosen else as_text(list(splits.values())[-1].stem)
    return imported_features(run, splits, label_files, name).path


def _by_split(*paths: PathLike | None) -> dict[str, Path]:
    return {split: Path(path) for split, path in zip(SPLITS, paths, strict=True) if path}


def show_config(file: PathLike | None, dataset: str | None, overrides: Overrides) -> str:
    """Without a file or a data set, the settings are those of a ResNet-12 for miniImageNet."""
    network = read_checkpoint(Path(file))[1] if file else {"name": "resnet12", "width": 1.0}
    return as_toml(checkpoint_spec(network, Dataset.of(dataset or "mini"), overrides))
