"""`fsl import`: read another tool's features or checkpoint."""

from pathlib import Path
from typing import Unpack

from fslcli.errors import UserError
from fslcli.pipeline.images import Dataset
from fslcli.pipeline.imports import checkpoint_spec, imported_backbone, imported_features
from fslcli.pipeline.run import PathLike, Run, RunOptions
from fslcli.settings.base import Overrides, as_toml, flatten
from fslcli.store.foreign import CHECKPOINT_SUFFIXES, read_checkpoint


def import_file(
    file: PathLike | None = None,
    *,
    base: PathLike | None = None,
    val: PathLike | None = None,
    novel: PathLike | None = None,
    dataset: str | None = None,
    settings: Overrides | None = None,
    **options: Unpack[RunOptions],
) -> Path:
    """Read a checkpoint as a backbone file, or features as a features file, and return its path."""
    run = Run.of(**options)
    splits = {
        split: Path(path)
        for split, path in {"base": base, "val": val, "novel": novel or file}.items()
        if path
    }
    if not splits or (file and novel):
        raise UserError(
            "Give one file, or name the splits' features with --base, --val and --novel."
        )
    if file and Path(file).suffix.lower() in CHECKPOINT_SUFFIXES:
        if len(splits) > 1:
            raise UserError(
                f"{file} is a checkpoint, and --base and --val are for features. Import them separately."
            )
        if not dataset:
            raise UserError(
                "A checkpoint does not say what it was trained on. Add --dataset, such as --dataset mini."
            )
        return imported_backbone(run, Path(file), Dataset.of(dataset), flatten(settings)).path
    if settings:
        raise UserError(
            "Settings describe a checkpoint's preprocessing, and features have none. Leave out --set."
        )
    name = Dataset.of(dataset).name if dataset else list(splits.values())[-1].stem
    return imported_features(run, splits, name).path


def show_config(file: PathLike | None, dataset: str | None, overrides: Overrides) -> str:
    """Without a file or a data set, the settings are those of a ResNet-12 for miniImageNet."""
    network = read_checkpoint(Path(file))[1] if file else {"name": "resnet12", "width": 1.0}
    return as_toml(checkpoint_spec(network, Dataset.of(dataset or "mini"), overrides))
