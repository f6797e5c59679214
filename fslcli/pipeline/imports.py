"""Features and backbone files that are read from other tools' formats."""

from pathlib import Path
from typing import Any

from fslcli.data.catalog import CATALOG
from fslcli.data.photos import content_hash
from fslcli.data.pickles import check_data_file
from fslcli.errors import UserError
from fslcli.pipeline.backbones import content_for
from fslcli.pipeline.images import Dataset
from fslcli.pipeline.run import Run
from fslcli.settings.base import Overrides, build
from fslcli.settings.images import SPLITS, BackboneSpec, published_input
from fslcli.store import cache
from fslcli.store.cache import Entry
from fslcli.store.file import digest
from fslcli.store.foreign import TORCH_SUFFIXES, holds_features, read_checkpoint, read_features
from fslcli.store.info import BackboneInfo, FeaturesInfo
from fslcli.store.kinds import BackboneFile, FeaturesFile
from fslcli.store.writing import Arrays, Content, in_group


def _content_hash(path: Path) -> str:
    check_data_file(path)
    return content_hash(path)


def imported_features(
    run: Run, splits: dict[str, Path], label_files: dict[str, Path], dataset: str
) -> FeaturesFile:
    """`label_files` has the labels of the splits whose own files have none."""
    hashes = {split: _content_hash(path) for split, path in splits.items()}
    if len(set(hashes.values())) < len(hashes):
        raise UserError(
            "The same features were given for two splits. Each split needs its own classes."
        )
    for split, path in label_files.items():
        hashes[split] = digest(hashes[split], _content_hash(path))

    def make(scratch: Path) -> Content:
        arrays: Arrays = {}
        shapes = {}
        for split, path in splits.items():
            features, labels, classes = read_features(path, label_files.get(split))
            arrays |= in_group(split, {"features": features, "labels": labels, "classes": classes})
            shapes[split] = features.shape
        if len({length for _, length in shapes.values()}) > 1:
            listing = ", ".join(f"{shapes[split][1]} in {path}" for split, path in splits.items())
            raise UserError(
                f"The features differ in length: {listing}. They must come from one backbone."
            )
        published: dict[str, int] = {}
        if dataset in CATALOG:
            published = dict(zip(SPLITS, CATALOG[dataset].images, strict=False))
        info = FeaturesInfo(
            dataset=dataset,
            complete=all(rows == published.get(split) for split, (rows, _) in shapes.items()),
            identity={split: digest(content) for split, content in hashes.items()},
        )
        return Content(arrays, info, {f"{split} file": path.name for split, path in splits.items()})

    return run.get_or_make(
        run.entry(FeaturesFile, f"{dataset}-imported", {}, {}, (dataset, hashes)), make
    )


def checkpoint_spec(
    network: dict[str, Any], dataset: Dataset, overrides: Overrides
) -> BackboneSpec:
    """A checkpoint has no input size, normalisation or channel order. Its data set gives them."""
    dataset.require_exists()
    is_s2m2 = network["name"] == "wrn28"
    # RFS, SKD and IER train on tieredImageNet's arrays as they are stored, with blue first.
    known = {
        "name": network["name"],
        "width": network["width"],
        "bgr": dataset.name == "tiered" and not is_s2m2,
    }
    return build(
        BackboneSpec, published_input(dataset.name, is_s2m2), known, overrides, owner="checkpoint"
    )


def imported_backbone(
    run: Run, path: Path, dataset: Dataset, overrides: dict[str, Any]
) -> BackboneFile:
    def make(scratch: Path) -> Content:
        weights, network = read_checkpoint(path)
        spec = checkpoint_spec(network, dataset, overrides)
        info = BackboneInfo(spec=spec, dataset=dataset.name, recipe=network["recipe"])
        try:
            return Content(content_for(info, weights).arrays, info, {"checkpoint": path.name})
        except UserError as error:
            raise UserError(f"{path}: {error}") from None

    return run.get_or_make(_backbone_entry(run, path, dataset, overrides), make)


def _backbone_entry(
    run: Run, path: Path, dataset: Dataset, overrides: dict[str, Any]
) -> Entry[BackboneFile]:
    label, extra = f"{dataset.name}-{path.stem}", (dataset.name, _content_hash(path))
    return run.entry(BackboneFile, label, overrides, {}, extra)


def is_checkpoint(run: Run, path: Path, dataset: Dataset | None, overrides: dict[str, Any]) -> bool:
    """A torch file may hold weights or features. One imported before need not be opened."""
    if path.suffix.lower() not in TORCH_SUFFIXES:
        return False
    if dataset and cache.find(run.workspace, _backbone_entry(run, path, dataset, overrides)):
        return True
    return not holds_features(path)
