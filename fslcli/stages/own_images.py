"""The user's support set, and perhaps a pool, as a features file: the support is its novel split, the pool its base."""

import json
import operator
from collections.abc import Callable
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fslcli.data.folders import as_text
from fslcli.data.photos import Photos, read_pool, read_support
from fslcli.errors import UserError
from fslcli.report.text import printable
from fslcli.runtime import team
from fslcli.runtime.progress import note, progress
from fslcli.runtime.threads import in_threads
from fslcli.settings.images import BackboneSpec
from fslcli.stages.chunks import Chunk, Journal
from fslcli.stages.lineage import find_source
from fslcli.stages.run import REVISIONS, Job, PathLike, Run
from fslcli.store import backbones
from fslcli.store.descriptors import DescriptorCache
from fslcli.store.features import check_finite
from fslcli.store.hdf5 import Blocks, Content, File, digest

if TYPE_CHECKING:
    from fslcli.models.describer import Describer

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
IMAGES_A_CHUNK = 128


def load_square(path: str, spec: BackboneSpec) -> np.ndarray:
    from fslcli.data.decode import open_picture, to_square

    return to_square(open_picture(path, spec.side, as_text(path)), spec.side, spec.fit)


def own_features(
    run: Run,
    source: PathLike | None,
    backbone: str | None,
    support: PathLike,
    unlabeled: PathLike | None,
    with_images: bool,
) -> File:
    """`with_images` also stores the pixels, which a teacher and fine-tuning need."""
    if team.size() > 1:
        raise UserError("--support is one task, which one process does. Run it without torchrun.")
    photos = {"novel": read_support(Path(support))} | ({"base": read_pool(Path(unlabeled))} if unlabeled else {})
    network = find_source(run, source, None, backbone or (None if source else DEFAULT_BACKBONE), "backbone")
    spec, name = backbones.spec_of(network), as_text(Path(support).resolve().stem)
    # The pool's paths are written out again in the CSV, where they must lead to the files.
    shown = {split: list(map(as_text, each.paths)) if split == "base" else each.names for split, each in photos.items()}
    contents = digest({split: (each.hashes, each.labels.tolist(), each.classes) for split, each in photos.items()})
    inputs = {"backbone": network}
    if with_images:
        images = Run(run.workspace).produce(
            "images",
            f"{name}-{spec.side}px",
            lambda job: _images(job, name, photos, spec),
            settings={"side": spec.side, "fit": spec.fit},
            inputs={},
            also=contents,
        )
        inputs |= {"images": images} | ({"base_images": images} if unlabeled else {})

    def make(job: Job) -> Content:
        from fslcli.models.describer import Describer

        describer = cache(lambda: Describer(backbones.load_encoder(network, run.runtime())))
        store = DescriptorCache(run.workspace, digest(REVISIONS["features"], network.fingerprint, run.arithmetic))
        arrays: dict[str, Any] = {}
        for split, each in photos.items():
            rows = inputs["images"].read(f"{split}/readable") if with_images else np.arange(len(each.paths))
            values = _describe(store, describer, spec, [(each.hashes[row], each.paths[row]) for row in rows], split)
            sizes = _block_sizes(store, describer)
            arrays |= {
                f"{split}/features": values[:, : sizes[0][0]],
                f"{split}/labels": each.labels[rows],
                f"{split}/classes": each.classes,
                f"{split}/paths": [shown[split][row] for row in rows],
            }
            if split == "novel":
                arrays |= {"novel/middle": values[:, sizes[0][0] :], "novel/hashes": each.hashes}
        about = {"dataset": name, "backbone": network.about, "own": True, "groups": sizes}
        return Content(arrays, about, run.runtime().describe())

    return run.inner.produce(
        "features", f"{name}-{backbones.title(network)}", make, settings={}, inputs=inputs, also=(contents, shown, name)
    )


def _block_sizes(store: DescriptorCache, describer: Callable[[], "Describer"]) -> list[list[int]]:
    if (sizes := store.get("sizes")) is None:
        store.put("sizes", sizes := np.array(json.dumps(describer().sizes())))
    return list(json.loads(str(sizes)))


def _describe(
    store: DescriptorCache,
    describer: Callable[[], "Describer"],
    spec: BackboneSpec,
    images: list[tuple[str, str]],
    split: str,
) -> np.ndarray:
    """The descriptors of (content hash, path) pairs."""
    import torch

    known = {content: values for content, _ in images if (values := store.get(content)) is not None}
    if missing := {content: path for content, path in images if content not in known}:
        decoded = zip(missing, in_threads(lambda path: load_square(path, spec), missing.values()), strict=True)
        encoder = describer().encoder
        with progress(f"Reading the {'pool' if split == 'base' else 'support set'}", len(missing), "image") as advance:
            while batch := dict(islice(decoded, encoder.batch_size)):
                with torch.no_grad():
                    described = describer()(torch.from_numpy(np.stack(list(batch.values()))).to(encoder.runtime.device))
                for content, values in zip(batch, described.cpu().numpy(), strict=True):
                    check_finite(values[None], as_text(missing[content]), remedy="Try --precision float32.")
                    store.put(content, values)
                    known[content] = values
                advance(len(batch))
    return np.stack([known[content] for content, _ in images])


def _images(job: Job, name: str, photos: dict[str, Photos], spec: BackboneSpec) -> Content:
    arrays: dict[str, Any] = {}
    for split, each in photos.items():
        journal = Journal(job.scratch / split, len(each.paths))
        _decode(journal, each.paths, spec, all_needed=split == "novel")
        flags = list(journal.array("readable").blocks)
        if not len(readable := np.flatnonzero(np.concatenate(flags))):
            raise UserError("No image of the pool can be read.")
        blocks = map(operator.getitem, journal.array("images").blocks, flags)
        arrays |= {
            f"{split}/images": Blocks((len(readable), spec.side, spec.side, 3), np.uint8, blocks),
            f"{split}/labels": each.labels[readable],
            f"{split}/classes": each.classes,
            f"{split}/readable": readable,
        }
    return Content(arrays, {"dataset": name})


def _decode(journal: Journal, paths: list[str], spec: BackboneSpec, all_needed: bool) -> None:
    """An unreadable support image is an error. One in the pool is named and left out."""

    def load(row: int) -> tuple[np.ndarray, bool]:
        try:
            return load_square(paths[row], spec), True
        except UserError as error:
            if all_needed:
                raise
            note(printable(f"Leaving out of the pool: {error}"))
            return np.zeros((spec.side, spec.side, 3), np.uint8), False

    def compute(rows: range) -> Chunk:
        images, readable = zip(*in_threads(load, rows), strict=True)
        return {"images": np.stack(images), "readable": np.array(readable)}

    journal.fill(journal.missing(IMAGES_A_CHUNK), compute)
