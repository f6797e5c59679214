"""`fsl import`: other tools' features and checkpoints to our files."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Unpack

from fslcli.data.catalog import CATALOG, identify
from fslcli.data.photos import content_hash
from fslcli.data.pickles import check_data_file
from fslcli.errors import UserError
from fslcli.settings.base import Overrides, build, flatten
from fslcli.settings.images import SPLITS, BackboneSpec, published_input
from fslcli.stages.run import Job, PathLike, Run, RunOptions
from fslcli.store import backbones
from fslcli.store.foreign import CHECKPOINT_SUFFIXES, read_checkpoint, read_features
from fslcli.store.hdf5 import Content, digest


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
    splits = {split: Path(path) for split, path in zip(SPLITS, (base, val, novel or file), strict=True) if path}
    if not splits or (file and novel):
        raise UserError("Give one file, or name the splits' features with --base, --val and --novel.")
    if file and Path(file).suffix.lower() in CHECKPOINT_SUFFIXES:
        if len(splits) > 1:
            raise UserError(f"{file} is a checkpoint, and --base and --val are for features. Import them apart.")
        return _import_checkpoint(run, Path(file), dataset, flatten(settings))
    if settings:
        raise UserError("Settings describe a checkpoint's preprocessing, and features have none. Leave out --set.")
    return _import_features(run, splits, _canonical(dataset) if dataset else splits[max(splits, key=SPLITS.index)].stem)


def _canonical(dataset: str) -> str:
    with suppress(UserError):
        return identify(dataset)[0]
    return dataset


def _content_hash(path: Path) -> str:
    check_data_file(path)
    return content_hash(path)


def _import_features(run: Run, splits: dict[Any, Path], dataset: str) -> Path:
    hashes = {split: _content_hash(path) for split, path in splits.items()}
    if len(set(hashes.values())) < len(hashes):
        raise UserError("The same features were given for two splits. Each split needs its own classes.")

    def make(job: Job) -> Content:
        arrays: dict[str, Any] = {}
        for split, path in splits.items():
            arrays |= dict(
                zip((f"{split}/{name}" for name in ("features", "labels", "classes")), read_features(path), strict=True)
            )
        lengths = {path: arrays[f"{split}/features"].shape[1] for split, path in splits.items()}
        if len(set(lengths.values())) > 1:
            listing = ", ".join(f"{length} in {path}" for path, length in lengths.items())
            raise UserError(f"The features differ in length: {listing}. They must come from one backbone.")
        published = dict(zip(SPLITS, CATALOG[dataset].images, strict=False)) if dataset in CATALOG else {}
        about = {
            "dataset": dataset,
            "complete": all(len(arrays[f"{split}/labels"]) == published.get(split) for split in splits),
            "identity": {split: digest(each) for split, each in hashes.items()},
        }
        return Content(arrays, about, {f"{split} file": path.name for split, path in splits.items()})

    return run.produce("features", f"{dataset}-imported", make, settings={}, inputs={}, also=(dataset, hashes)).path


def _spec(found: dict[str, Any], dataset: str | None, given: Overrides) -> BackboneSpec:
    """A checkpoint does not hold its input size, normalisation or channel order, so they follow from the data set."""
    if not dataset:
        raise UserError("A checkpoint does not say what it was trained on. Add --dataset, such as --dataset mini.")
    name, s2m2 = identify(dataset)[0], found["name"] == "wrn28"
    # RFS, SKD and IER train on tiered's arrays as they are, blue first.
    known = {"name": found["name"], "width": found["width"], "bgr": name == "tiered" and not s2m2}
    return build(BackboneSpec, published_input(name, s2m2), known, given, owner="checkpoint")


def checkpoint_spec(file: PathLike | None, dataset: str | None, given: Overrides) -> BackboneSpec:
    return _spec(
        read_checkpoint(Path(file))[1] if file else {"name": "resnet12", "width": 1.0}, dataset or "mini", given
    )


def _import_checkpoint(run: Run, path: Path, dataset: str | None, given: dict[str, Any]) -> Path:
    name = identify(dataset)[0] if dataset else ""

    def make(job: Job) -> Content:
        from fslcli.models.encoder import Encoder

        weights, found = read_checkpoint(path)
        spec, runtime = _spec(found, dataset, given), Run(run.workspace, device="cpu").runtime()
        try:
            with runtime.seeded(0):
                arrays = backbones.weight_arrays(Encoder(spec, runtime, weights))
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        return Content(arrays, backbones.describe(spec, name, found["recipe"]), {"checkpoint": path.name})

    return run.produce(
        "backbone", f"{name}-{path.stem}", make, settings=given, inputs={}, also=(name, _content_hash(path))
    ).path
