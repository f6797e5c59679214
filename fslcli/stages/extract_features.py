"""`fsl extract-features`: a backbone and a data set to a features file."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from fslcli.data.catalog import identify, published_splits
from fslcli.errors import UserError, some
from fslcli.runtime import team
from fslcli.runtime.progress import note, progress
from fslcli.settings.base import Overrides, build, values_of
from fslcli.settings.images import SPLITS, ExtractSettings
from fslcli.stages.chunks import Chunk, Journal
from fslcli.stages.datasets import MissingData, images_for
from fslcli.stages.lineage import dataset_name, find_source, made_from, only
from fslcli.stages.run import REVISIONS, Job, PathLike, Run, RunOptions
from fslcli.store import backbones
from fslcli.store.features import SplitImages, check_finite, dataset_of
from fslcli.store.hdf5 import Blocks, Content, File, digest, in_blocks

if TYPE_CHECKING:
    from fslcli.models.encoder import Encoder

BATCHES_A_CHUNK = 8


@dataclass(frozen=True)
class Data:
    """The flags that choose the evaluated set."""

    dataset: PathLike | None = None
    data: PathLike | None = None
    download: bool = False


def extract_features(
    source: PathLike | None = None,
    *,
    backbone: str | None = None,
    dataset: PathLike | None = None,
    data: PathLike | None = None,
    download: bool = False,
    settings: Overrides | None = None,
    **options: Unpack[RunOptions],
) -> Path:
    """Compute a backbone's features of its own data set or of another, and return the path of their file."""
    run, chosen = Run.of(**options), build(ExtractSettings, settings, owner="extract-features")
    network = find_source(run, source, dataset, backbone, "backbone")
    return _extract(run, network, _inputs(run, network, Data(dataset, data, download)), chosen).path


def features_for(run: Run, source: File, wanted: Data, named: bool) -> File:
    """The features that a later stage needs, made if they are lacking. `named` says that the user chose `source`."""
    if source.kind == "labels":
        source = run.workspace.input_of(source, "features")
    if source.kind == "features":
        if not wanted.dataset or dataset_name(wanted.dataset, [source]) == dataset_of(source):
            return source
        if "backbone" not in source.inputs:
            raise UserError(f"{source.path} holds imported features of {dataset_of(source)}. Leave out --dataset.")
        source = run.workspace.input_of(source, "backbone")

    earlier = [] if named else made_from(run.workspace.files("features"), "backbone", source)
    if earlier and not wanted.dataset and not source.about["dataset"]:
        return only(earlier, "features files", "Name one as the argument, or choose with --dataset")
    inputs = _inputs(run, source, wanted)
    earlier = [file for file in made_from(earlier, "images", inputs["images"]) if file.intact]
    if (
        len(earlier) == 1
        and run.arithmetic == ("auto", "auto")
        and ("base_images" in earlier[0].inputs) == ("base_images" in inputs)
    ):
        note(f"Using {earlier[0].path}")
        return earlier[0]
    return _extract(run.inner, source, inputs, ExtractSettings())


def _inputs(run: Run, backbone: File, wanted: Data) -> dict[str, File]:
    """The backbone, the evaluated images, and the images of the base split, which stays the backbone's own."""
    spec, home = backbones.spec_of(backbone), backbone.about["dataset"]
    if not (wanted.dataset or home):
        raise UserError(f"{spec.name} has no data set of its own. Choose one with --dataset.")

    def own_images() -> File:
        if "images" in backbone.inputs and not (wanted.data and not wanted.dataset):
            return run.workspace.input_of(backbone, "images")
        return images_for(run.workspace, home, spec, *(() if wanted.dataset else (wanted.data, wanted.download)))

    images = _evaluated_images(run, backbone, wanted) if wanted.dataset else own_images()
    base: File | None = images
    if home and wanted.dataset and not _is_home(backbone, images):
        try:
            base = own_images()
        except MissingData:
            base = None
            note(
                f"Going on without a base split: {home} is not in the workspace. `fsl extract-features --data` adds it."
            )
    has_base = base and "base" in base.about["identity"]
    return {"backbone": backbone, "images": images} | ({"base_images": base} if base and has_base else {})


def _is_home(backbone: File, images: File) -> bool:
    if images.about["dataset"] != backbone.about["dataset"] or "base" not in images.about["identity"]:
        return False
    return "classes" not in backbone.shapes or set(backbone.read_names("classes")) == set(
        images.read_names("base/classes")
    )


def _evaluated_images(run: Run, backbone: File, wanted: Data) -> File:
    assert wanted.dataset
    spec, (name, folder) = backbones.spec_of(backbone), identify(wanted.dataset)
    if folder and name == backbone.about["dataset"]:  # Perhaps the folder that pretraining split by class.
        with suppress(UserError):
            images = images_for(run.workspace, folder, spec, split_seed=backbone.settings.get("seed"))
            if _is_home(backbone, images):
                return images
    return images_for(run.workspace, wanted.dataset, spec, wanted.data, wanted.download)


def _shared_classes(backbone: File, images: File, settings: ExtractSettings) -> set[str]:
    """The evaluated classes that the backbone was trained on, if they are to be dropped."""
    if settings.overlap == "allow":
        return set()
    seen = set(backbone.read_names("classes") if "classes" in backbone.shapes else ())
    if not seen & published_splits(backbone.about["dataset"]).keys():
        seen |= {name for name, split in published_splits(backbone.about["dataset"]).items() if split == "base"}
    splits = [split for split in ("val", "novel") if split in images.about["identity"] and split in settings.splits]
    evaluated = {name for split in splits for name in images.read_names(f"{split}/classes")}
    published = published_splits(images.about["dataset"]) if images.about["catalogued"] else {}
    # Files that only number their classes still hold the published ones.
    unnamed = set() if evaluated & published.keys() else {name for name, split in published.items() if split in splits}
    shared = seen & (evaluated | unnamed)
    if shared and (settings.overlap == "refuse" or shared & unnamed):
        drop = "" if shared & unnamed else "overlap=drop` to leave them out, or `--set "
        raise UserError(
            f"{len(shared)} evaluated classes of {images.about['dataset']} are base classes of the backbone, "
            f"which would flatter the results: {some(sorted(shared))}. "
            f"Run `fsl extract-features` with `--set {drop}overlap=allow`."
        )
    return shared


def _extract(run: Run, backbone: File, inputs: dict[str, File], settings: ExtractSettings) -> File:
    images = inputs["images"]
    sources = {"base": inputs.get("base_images"), "val": images, "novel": images}
    present = {split: file for split in SPLITS if (file := sources[split]) and split in file.about["identity"]}
    splits = {split: file for split, file in present.items() if split in settings.splits}
    if not splits:
        raise UserError(f"{images.about['dataset']} has only the splits {some(present)}. Set splits to one of them.")

    def make(job: Job) -> Content:
        dropped = _shared_classes(backbone, images, settings)
        encoder = cache(lambda: backbones.load_encoder(backbone, run.runtime()))
        arrays: dict[str, Any] = {}
        identity, makings = {}, {}
        for split, file in splits.items():
            names, labels = file.read_names(f"{split}/classes"), file.read(f"{split}/labels")
            keep = np.array([split == "base" or name not in dropped for name in names])
            rows = None if keep.all() else np.flatnonzero(keep[labels])
            identity[split] = file.about["identity"][split]
            if rows is not None:
                if not len(rows):
                    continue
                arrays[f"{split}/rows"], labels = rows, (keep.cumsum() - 1)[labels[rows]]
                identity[split] = digest(identity[split], keep.tolist())
            views = 1 if split == "base" else settings.views  # Its images are many, and none is ever classified.
            makings[split] = digest(
                REVISIONS["features"],
                backbone.fingerprint,
                file.fingerprint,
                identity[split],
                views,
                run.arithmetic,
            )
            arrays[f"{split}/labels"] = labels
            arrays[f"{split}/classes"] = [name for name, kept in zip(names, keep, strict=True) if kept]
            if twin := _extracted_before(run, split, makings[split]):
                features = twin.map(f"{split}/features")
                arrays[f"{split}/features"] = Blocks(features.shape, features.dtype, in_blocks(features))
            else:
                journal = Journal(job.scratch / split, len(labels))
                _embed(journal, encoder(), SplitImages(file.map(f"{split}/images"), rows), split, views)
                arrays[f"{split}/features"] = journal.array("features")
        about = {
            "dataset": images.about["dataset"],
            "complete": images.about["complete"] and not dropped,
            "backbone": backbone.about,
            "identity": identity,
            "makings": makings,
            "views": settings.views,
        }
        return Content(arrays, about, run.runtime().describe())

    label = f"{images.about['dataset']}-{backbones.title(backbone)}"
    return run.produce("features", label, make, settings=values_of(settings), inputs=inputs)


def _extracted_before(run: Run, split: str, making: str) -> File | None:
    """A file with the very same features of a split: every cross-domain file shares the base split."""
    files = run.workspace.files("features") if team.leads() and not run.force else []
    twins = (file.path for file in files if file.about.get("makings", {}).get(split) == making and file.intact)
    return File(path) if (path := team.share(next(twins, None))) else None


def _embed(journal: Journal, encoder: "Encoder", images: SplitImages, split: str, views: int) -> None:
    import torch

    from fslcli.data.bank import ImageBank

    # Each image is used once, so it stays on the host and is fetched ahead of need.
    bank = ImageBank(images.stored, encoder.runtime.device, resident=False)
    chunks = journal.missing(encoder.batch_size * max(1, BATCHES_A_CHUNK // views))
    with progress(f"Extracting {split}", journal.total, "image", journal.total - sum(map(len, chunks))) as advance:

        def compute(rows: range) -> Chunk:
            batches = np.array_split(
                images.places(np.array(rows)), range(encoder.batch_size, len(rows), encoder.batch_size)
            )
            features = torch.cat([encoder.embed(batch, views) for batch in bank.batches(batches)]).cpu().numpy()
            check_finite(
                features, f"The {split} split", rows.start, "Try --precision float32, or check the backbone's weights."
            )
            advance(len(rows) * team.size())
            return {"features": features}

        journal.fill(chunks, compute)
