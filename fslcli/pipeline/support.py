"""The user's own images as a features file, whose novel split is the support set.

A pool of images without labels is its base split.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fslcli.data.folders import Skipped, as_text, counted
from fslcli.data.labelled import LabelledImage, read_labelled
from fslcli.data.photos import Photos, check_support, read_pool, training_part
from fslcli.errors import UserError
from fslcli.pipeline.extractors import arithmetic_for
from fslcli.pipeline.image_features import ImageFeatureCache
from fslcli.pipeline.notes import print_notes
from fslcli.pipeline.run import PathLike, Run
from fslcli.runtime.threads import thread_map
from fslcli.settings.images import Decoding, InputSettings, ValueRange
from fslcli.store.chunks import ChunkStore
from fslcli.store.file import File, digest
from fslcli.store.info import BackboneInfo, FeaturesInfo, ImagesInfo
from fslcli.store.kinds import BackboneFile, FeaturesFile, ImagesFile
from fslcli.store.writing import Arrays, Blocks, Content, in_group

IMAGES_PER_CHUNK, LINE_WIDTH = 128, 80


@dataclass(frozen=True)
class SupportSet:
    """What --support and --unlabeled name."""

    name: str
    photos: Photos
    pool: Photos | None
    held_out: list[LabelledImage]
    """The labelled images of the splits that are not for training."""
    pixel_range: ValueRange | None
    """The user's choice, if any."""

    @classmethod
    def read(
        cls,
        support: PathLike,
        unlabeled: PathLike | None,
        data: PathLike | None,
        settings: InputSettings,
    ) -> "SupportSet":
        """Find the images, and print the classes and whatever was left out."""
        source, where = Path(support), as_text(str(support))
        found = read_labelled(source, settings.columns, Path(data) if data else None)
        print_notes(found.notes)
        training, held_out = training_part(found, source)
        if parts := sorted({image.part for image in training} - {""}):
            where = f"the part {' and '.join(parts)} of {where}"
        check_support(training, where, from_table=bool(found.tables))
        photos = Photos.of(training)
        if copies := len(training) - len(photos.paths):
            print_notes([f"Left out {counted(copies, 'file')} identical to another of its class."])
        print_notes(_class_lines(photos, where))
        pool = None
        if unlabeled:
            pool = read_pool(Path(unlabeled), skipped := Skipped())
            print_notes(skipped.notes())
        return cls(as_text(source.resolve().stem), photos, pool, held_out, settings.value_range)

    def decoding(self) -> Decoding:
        from fslcli.pipeline.conversion import decoding_for

        return decoding_for(self.photos.paths, self.pixel_range)

    @property
    def splits(self) -> dict[str, Photos]:
        return {"novel": self.photos, "base": self.pool} if self.pool else {"novel": self.photos}

    @property
    def content_hash(self) -> str:
        splits = self.splits.items()
        return digest(
            {name: (split.hashes, split.labels.tolist(), split.classes) for name, split in splits}
        )


def _class_lines(photos: Photos, where: str) -> Iterator[str]:
    yield f"Training on {where}: {len(photos.paths):,} images in {len(photos.classes):,} classes"
    sizes, line = Counter(photos.labels.tolist()), " "
    for label, name in enumerate(photos.classes):
        item = f" {name} ({sizes[label]:,}),"
        if line.strip() and len(line + item) > LINE_WIDTH:
            yield line
            line = " "
        line += item
    yield line.removesuffix(",")


def support_features(
    run: Run, backbone: BackboneFile, support: SupportSet, with_images: bool
) -> FeaturesFile:
    """`with_images` also stores the pixels, which a teacher and fine-tuning need."""

    @cache
    def info() -> BackboneInfo:
        return backbone.info.model_copy(update={"decoding": support.decoding()})

    # The set's own pixel range follows from its content, so the keys need only the user's choice.
    spec = backbone.info.spec
    settings = {"side": spec.side, "fit": spec.fit, "pixel_range": support.pixel_range}
    # Pool images keep their whole paths, since `pseudolabel --csv` must lead to the files.
    paths = {"novel": support.photos.names}
    inputs: dict[str, File] = {"backbone": backbone}
    if with_images:
        inputs["images"] = _support_images(run, support, settings, info)
    if support.pool:
        paths["base"] = list(map(as_text, support.pool.paths))
        inputs["base_images"] = inputs["images"]

    def make(scratch: Path) -> Content:
        cached = ImageFeatureCache(run, backbone.prepared_as(info()))
        arrays: Arrays = {}
        for split, photos in support.splits.items():
            rows = np.arange(len(photos.paths))
            if with_images:
                rows = inputs["images"].read(f"{split}/readable")
            hashes = [photos.hashes[row] for row in rows]
            files = {photos.hashes[row]: photos.paths[row] for row in rows}
            cached.add_missing(files, "pool" if split == "base" else "support set")
            usual_length = sum(cached.groups()[0])
            split_arrays: Arrays = {
                "features": cached.read(hashes, slice(usual_length)),
                "labels": photos.labels[rows],
                "classes": photos.classes,
                "paths": [paths[split][row] for row in rows],
            }
            if split == "novel":
                split_arrays["middle"] = cached.read(hashes, slice(usual_length, None))
                split_arrays["hashes"] = photos.hashes
                split_arrays["thumbnails"] = cached.thumbnails(hashes)
            arrays |= in_group(split, split_arrays)
        about = FeaturesInfo(
            dataset=support.name, backbone=info(), is_support=True, groups=cached.groups()
        )
        return Content(arrays, about, run.runtime().provenance())

    label = f"{support.name}-{backbone.info.title}"
    extra = support.content_hash, paths, support.name, arithmetic_for(run, spec)
    return run.get_or_make(run.entry(FeaturesFile, label, settings, inputs, extra), make)


def _support_images(
    run: Run, support: SupportSet, settings: dict[str, Any], backbone: Callable[[], BackboneInfo]
) -> ImagesFile:
    side = settings["side"]

    def make(scratch: Path) -> Content:
        arrays: Arrays = {}
        for split, photos in support.splits.items():
            store, total = ChunkStore(scratch / split), len(photos.paths)
            _decode(store, photos.paths, backbone(), is_pool=split == "base")
            flags = list(store.array("readable", total).blocks)
            readable = np.flatnonzero(np.concatenate(flags))
            if not len(readable):
                raise UserError("No image of the pool can be read.")
            blocks = map(operator.getitem, store.array("images", total).blocks, flags)
            split_arrays: Arrays = {
                "images": Blocks((len(readable), side, side, 3), np.uint8, blocks),
                "labels": photos.labels[readable],
                "classes": photos.classes,
                "readable": readable,
            }
            arrays |= in_group(split, split_arrays)
        return Content(arrays, ImagesInfo(dataset=support.name))

    any_device = Run(run.workspace, force=run.force)  # Decoding does not depend on the device.
    label = f"{support.name}-{side}px"
    entry = any_device.entry(ImagesFile, label, settings, {}, support.content_hash)
    return any_device.get_or_make(entry, make)


def _decode(store: ChunkStore, paths: list[str], backbone: BackboneInfo, is_pool: bool) -> None:
    """Unreadable images are left out of a pool. In a support set they are an error."""
    from fslcli.data.decode import load_square, unreadable

    spec = backbone.spec
    errors: list[UserError] = []

    def load(row: int) -> tuple[np.ndarray, bool]:
        try:
            return load_square(paths[row], spec, backbone.decoding), True
        except UserError as error:
            errors.append(error)
            return np.zeros((spec.side, spec.side, 3), np.uint8), False

    for rows in store.missing(len(paths), IMAGES_PER_CHUNK):
        images, readable = zip(*thread_map(load, rows), strict=True)
        if is_pool or all(readable):
            store.save(rows, {"images": np.stack(images), "readable": np.array(readable)})
    if errors and not is_pool:
        raise unreadable(errors)
    print_notes(sorted(f"Leaving out of the pool: {error}" for error in errors))
