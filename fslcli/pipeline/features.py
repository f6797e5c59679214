"""Features files of a data set."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fslcli.data.catalog import CATALOG, published_splits
from fslcli.engine.split import SplitImages
from fslcli.errors import UserError, short_list
from fslcli.pipeline.images import Dataset, MissingData, images_for
from fslcli.pipeline.run import REVISIONS, Run
from fslcli.runtime import distributed
from fslcli.runtime.progress import note, progress
from fslcli.settings.base import values_of
from fslcli.settings.images import SPLITS, BackboneSpec, ExtractSettings
from fslcli.store.chunks import Chunk, ChunkStore
from fslcli.store.file import File, digest
from fslcli.store.info import FeaturesInfo
from fslcli.store.kinds import BackboneFile, FeaturesFile, FeatureSplit, ImagesFile, check_finite
from fslcli.store.workspace import MissingInput, Workspace
from fslcli.store.writing import Arrays, Blocks, Content, in_group

if TYPE_CHECKING:
    from fslcli.engine.extraction import Extractor

OVERLAP_CAVEAT, NO_BASE_CAVEAT = "overlap allowed", "no base split"


def features_for(
    run: Run, backbone: BackboneFile, dataset: Dataset, settings: ExtractSettings
) -> FeaturesFile:
    """A backbone's features of a data set. The base split is that of the backbone's own set."""
    images = evaluated_images(run.workspace, dataset, backbone.info.spec, backbone)
    inputs: dict[str, File] = {"backbone": backbone, "images": images}
    files = {split: images for split in images.identities if split != "base"}
    caveats = [OVERLAP_CAVEAT] if settings.overlap == "allow" else []
    if "base" in settings.splits:
        try:
            base = _base_images(run.workspace, backbone, images)
        except (MissingData, MissingInput):
            caveats.append(NO_BASE_CAVEAT)
            note(
                f"Going on without a base split, since the images of {backbone.info.dataset} are not "
                "in the workspace. To add them, run `fsl extract-features` on that data set."
            )
        else:
            if "base" in base.identities:
                files["base"] = inputs["base_images"] = base
    files = {split: files[split] for split in SPLITS if split in files and split in settings.splits}
    if not files:
        raise UserError(
            f"{dataset.name} has only the splits {short_list(images.identities)}. "
            "Set splits to one of them."
        )

    def make(scratch: Path) -> Content:
        dropped = _classes_to_drop(backbone, images, settings)
        extractor = cache(lambda: load_extractor(run, backbone))
        arrays: Arrays = {}
        identities, split_keys = {}, {}
        for split, file in files.items():
            kept = _without_classes(file, split, set() if split == "base" else dropped)
            if not kept:
                continue
            split_arrays, split_images, identities[split] = kept
            views = 1 if split == "base" else settings.views  # No base image is ever classified.
            sources = backbone.fingerprint, file.fingerprint, identities[split]
            split_keys[split] = digest(REVISIONS["features"], *sources, views, run.arithmetic)
            features = _extracted_before(run, split, split_keys[split]) or extract_split(
                ChunkStore(scratch / split), extractor(), split_images, split, views
            )
            arrays |= in_group(split, split_arrays | {"features": features})
        info = FeaturesInfo(
            dataset=dataset.name,
            complete=bool(images.info.complete) and not dropped,
            backbone=backbone.info,
            identity=identities,
            split_keys=split_keys,
            views=settings.views,
            caveats=caveats or None,
        )
        return Content(arrays, info, run.runtime().provenance())

    # The images file does not tell a folder from the catalogued set that it is called like.
    other_name = [dataset.name] if dataset.name != images.info.dataset else []
    label = f"{images.info.dataset}-{backbone.info.title}"
    entry = run.entry(
        FeaturesFile, label, values_of(settings), inputs, other_name + caveats or None
    )
    return run.get_or_make(entry, make)


def load_extractor(run: Run, backbone: BackboneFile, middle: bool = False) -> "Extractor":
    from fslcli.engine.extraction import Extractor

    return Extractor(backbone.load_encoder(run.runtime()), middle)


def evaluated_images(
    workspace: Workspace, dataset: Dataset, spec: BackboneSpec, backbone: BackboneFile | None
) -> ImagesFile:
    if backbone and dataset.name == backbone.info.dataset:
        if dataset.folder:  # If pretraining split this folder by class, keep those splits.
            with suppress(UserError):
                images = images_for(workspace, dataset, spec, backbone.settings.get("seed"))
                if _was_trained_on(backbone, images):
                    return images
        elif not (dataset.data or dataset.download):
            return _training_images(workspace, backbone)
    return images_for(workspace, dataset, spec)


def _training_images(workspace: Workspace, backbone: BackboneFile) -> ImagesFile:
    """The data set that a backbone was trained on."""
    name, spec = backbone.info.dataset, backbone.info.spec
    if "images" not in backbone.inputs:  # An imported checkpoint knows only the set's name.
        dataset = Dataset.of(name)
        if not (dataset.folder or dataset.is_catalogued):
            raise MissingData(
                f"{backbone.path} was trained on {name}. Give that folder with --dataset."
            )
        return images_for(workspace, dataset, spec)
    if name in CATALOG and not workspace.find_input(backbone, "images", ImagesFile):
        images = images_for(workspace, Dataset(name), spec)
        if _was_trained_on(backbone, images):
            return images
    return workspace.input_of(backbone, "images", ImagesFile)


def _base_images(workspace: Workspace, backbone: BackboneFile, evaluated: ImagesFile) -> ImagesFile:
    """A timm model has no data set of its own, and takes the evaluated set's base split."""
    if not backbone.info.dataset or _was_trained_on(backbone, evaluated):
        return evaluated
    return _training_images(workspace, backbone)


def _was_trained_on(backbone: BackboneFile, images: ImagesFile) -> bool:
    if (
        images.info.dataset != backbone.info.dataset.removeprefix("./")
        or "base" not in images.identities
    ):
        return False
    return not backbone.class_names or set(backbone.class_names) == set(
        images.read_names("base/classes")
    )


def _classes_to_drop(
    backbone: BackboneFile, images: ImagesFile, settings: ExtractSettings
) -> set[str]:
    """The evaluated classes that the backbone was trained on. By default they are an error."""
    if settings.overlap == "allow":
        return set()
    seen, backbone_splits = set(backbone.class_names), published_splits(backbone.info.dataset)
    if not seen & backbone_splits.keys():
        seen |= {name for name, split in backbone_splits.items() if split == "base"}
    splits = {"val", "novel"} & images.identities.keys() & set(settings.splits)
    evaluated = {name for split in splits for name in images.read_names(f"{split}/classes")}
    # Files that only number their classes still hold the published ones.
    published, unnamed = (
        published_splits(images.info.dataset) if images.info.catalogued else {},
        set(),
    )
    if not evaluated & published.keys():
        unnamed = {name for name, split in published.items() if split in splits}
    shared = seen & (evaluated | unnamed)
    if shared and (settings.overlap == "refuse" or shared & unnamed):
        remedies = "`--set overlap=allow` to keep them"
        if not shared & unnamed:
            remedies = f"`--set overlap=drop` to leave them out, or {remedies}"
        raise UserError(
            f"{len(shared)} evaluated classes of {images.info.dataset} are base classes of the "
            f"backbone, which would inflate the results: {short_list(sorted(shared))}. "
            f"Run `fsl extract-features` with {remedies}."
        )
    return shared


def _without_classes(
    file: ImagesFile, split: str, dropped: set[str]
) -> tuple[Arrays, SplitImages, str] | None:
    """What is left of a split: its labels and classes, its images, and its identity."""
    names, labels = file.read_names(f"{split}/classes"), file.read(f"{split}/labels")
    stored, identity = file.map(f"{split}/images"), file.identities[split]
    keep = np.array([name not in dropped for name in names])
    if keep.all():
        return {"labels": labels, "classes": names}, SplitImages(stored), identity
    if not keep.any():
        return None
    rows = np.flatnonzero(keep[labels])
    arrays: Arrays = {
        "rows": rows,
        "labels": (keep.cumsum() - 1)[labels[rows]],
        "classes": [name for name in names if name not in dropped],
    }
    return arrays, SplitImages(stored, rows), digest(identity, keep.tolist())


def _extracted_before(run: Run, split: str, split_key: str) -> Blocks | None:
    """The same split from another file. All of a backbone's files share the base split."""
    files = run.workspace.files(FeaturesFile) if distributed.is_main() and not run.force else []
    paths = (
        file.path for file in files if file.info.split_keys.get(split) == split_key and file.intact
    )
    path = distributed.broadcast(next(paths, None))
    return Blocks.of(File(path).map(f"{split}/features")) if path else None


def extract_split(
    store: ChunkStore, extractor: "Extractor", images: SplitImages, split: str, views: int
) -> Blocks:
    total = len(images)
    chunks = store.missing(total, extractor.chunk_size(views))
    with progress(f"Extracting {split}", total, "image", total - sum(map(len, chunks))) as advance:

        def compute(rows: range) -> Chunk:
            features = extractor(images, rows, views)
            remedy = "Try --precision float32, or check the backbone's weights."
            check_finite(features, f"The {split} split", rows.start, remedy)
            advance(len(rows) * distributed.world_size())
            return {"features": features}

        store.fill(chunks, compute)
    return store.array("features", total)


def images_of(workspace: Workspace, split: FeatureSplit) -> SplitImages:
    file = workspace.input_of(
        split.file, "base_images" if split.name == "base" else "images", ImagesFile
    )
    return SplitImages(file.map(f"{split.name}/images"), split.image_rows)


def require_images(features: FeaturesFile, who: str) -> None:
    if "backbone" not in features.inputs:
        raise UserError(
            f"{who} needs the images and their backbone, and {features.path} holds imported "
            "features only. Import the checkpoint with `fsl import` and start from that, or choose "
            "a probe such as firth or dc."
        )
