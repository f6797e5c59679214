"""The user's own images as a features file: the support set is its novel split, the pool its base."""

import operator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fslcli.data.folders import as_text
from fslcli.data.photos import Photos, read_pool, read_support
from fslcli.errors import UserError
from fslcli.pipeline.image_features import ImageFeatureCache
from fslcli.pipeline.run import PathLike, Run
from fslcli.report.text import printable
from fslcli.runtime.progress import note
from fslcli.runtime.threads import thread_map
from fslcli.settings.images import BackboneSpec
from fslcli.store.chunks import Chunk, ChunkStore
from fslcli.store.file import File, digest
from fslcli.store.info import FeaturesInfo, ImagesInfo
from fslcli.store.kinds import BackboneFile, FeaturesFile, ImagesFile
from fslcli.store.writing import Arrays, Blocks, Content, in_group

IMAGES_PER_CHUNK = 128


@dataclass(frozen=True)
class SupportSet:
    """What --support and --unlabeled name."""

    name: str
    photos: Photos
    pool: Photos | None

    @classmethod
    def read(cls, support: PathLike, unlabeled: PathLike | None) -> "SupportSet":
        photos, pool = (
            read_support(Path(support)),
            read_pool(Path(unlabeled)) if unlabeled else None,
        )
        return cls(as_text(Path(support).resolve().stem), photos, pool)

    @property
    def splits(self) -> dict[str, Photos]:
        return {"novel": self.photos, "base": self.pool} if self.pool else {"novel": self.photos}

    @property
    def content_hash(self) -> str:
        splits = self.splits.items()
        return digest(
            {name: (split.hashes, split.labels.tolist(), split.classes) for name, split in splits}
        )


def support_features(
    run: Run, backbone: BackboneFile, support: SupportSet, with_images: bool
) -> FeaturesFile:
    """`with_images` also stores the pixels, which a teacher and fine-tuning need."""
    # Pool images keep their whole paths, since `pseudolabel --csv` must lead to the files.
    paths = {"novel": support.photos.names}
    inputs: dict[str, File] = {"backbone": backbone}
    if with_images:
        inputs["images"] = _support_images(run, support, backbone.info.spec)
    if support.pool:
        paths["base"] = list(map(as_text, support.pool.paths))
        inputs["base_images"] = inputs["images"]

    def make(scratch: Path) -> Content:
        cache = ImageFeatureCache(run, backbone)
        arrays: Arrays = {}
        for split, photos in support.splits.items():
            rows = np.arange(len(photos.paths))
            if with_images:
                rows = inputs["images"].read(f"{split}/readable")
            hashes = [photos.hashes[row] for row in rows]
            files = {photos.hashes[row]: photos.paths[row] for row in rows}
            cache.add_missing(files, "pool" if split == "base" else "support set")
            usual_length = cache.groups()[0][0]
            split_arrays: Arrays = {
                "features": cache.read(hashes, slice(usual_length)),
                "labels": photos.labels[rows],
                "classes": photos.classes,
                "paths": [paths[split][row] for row in rows],
            }
            if split == "novel":
                split_arrays["middle"] = cache.read(hashes, slice(usual_length, None))
                split_arrays["hashes"] = photos.hashes
                split_arrays["thumbnails"] = cache.thumbnails(hashes)
            arrays |= in_group(split, split_arrays)
        info = FeaturesInfo(
            dataset=support.name, backbone=backbone.info, is_support=True, groups=cache.groups()
        )
        return Content(arrays, info, run.runtime().provenance())

    label, extra = (
        f"{support.name}-{backbone.info.title}",
        (support.content_hash, paths, support.name, "with thumbnails"),
    )
    return run.get_or_make(run.entry(FeaturesFile, label, {}, inputs, extra), make)


def _support_images(run: Run, support: SupportSet, spec: BackboneSpec) -> ImagesFile:
    def make(scratch: Path) -> Content:
        arrays: Arrays = {}
        for split, photos in support.splits.items():
            store, total = ChunkStore(scratch / split), len(photos.paths)
            _decode(store, photos.paths, spec, skip_unreadable=split == "base")
            flags = list(store.array("readable", total).blocks)
            readable = np.flatnonzero(np.concatenate(flags))
            if not len(readable):
                raise UserError("No image of the pool can be read.")
            blocks = map(operator.getitem, store.array("images", total).blocks, flags)
            split_arrays: Arrays = {
                "images": Blocks((len(readable), spec.side, spec.side, 3), np.uint8, blocks),
                "labels": photos.labels[readable],
                "classes": photos.classes,
                "readable": readable,
            }
            arrays |= in_group(split, split_arrays)
        return Content(arrays, ImagesInfo(dataset=support.name))

    any_device = Run(run.workspace, force=run.force)  # Decoding does not depend on the device.
    label, settings = f"{support.name}-{spec.side}px", {"side": spec.side, "fit": spec.fit}
    entry = any_device.entry(ImagesFile, label, settings, {}, support.content_hash)
    return any_device.get_or_make(entry, make)


def _decode(store: ChunkStore, paths: list[str], spec: BackboneSpec, skip_unreadable: bool) -> None:
    from fslcli.data.decode import load_square

    def load(row: int) -> tuple[np.ndarray, bool]:
        try:
            return load_square(paths[row], spec), True
        except UserError as error:
            if not skip_unreadable:
                raise
            note(printable(f"Leaving out of the pool: {error}"))
            return np.zeros((spec.side, spec.side, 3), np.uint8), False

    def compute(rows: range) -> Chunk:
        images, readable = zip(*thread_map(load, rows), strict=True)
        return {"images": np.stack(images), "readable": np.array(readable)}

    store.fill(store.missing(len(paths), IMAGES_PER_CHUNK), compute)
