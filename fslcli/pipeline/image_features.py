"""Features of single images, cached by content, so that adding a class costs only its own images."""

import json
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from fslcli.data.folders import as_text
from fslcli.engine.split import SplitImages
from fslcli.pipeline.features import load_extractor
from fslcli.pipeline.run import REVISIONS, Run
from fslcli.runtime.progress import progress
from fslcli.runtime.threads import thread_map
from fslcli.store.atomic import replacing
from fslcli.store.chunks import ChunkStore
from fslcli.store.file import digest
from fslcli.store.kinds import BackboneFile, check_finite
from fslcli.store.writing import Blocks

if TYPE_CHECKING:
    from fslcli.engine.extraction import Extractor

THUMBNAIL_SIDE = 32


class ImageFeatureCache:
    """New rows are only ever appended. Of two rows for one image, the later one counts."""

    def __init__(self, run: Run, backbone: BackboneFile) -> None:
        self.run, self.backbone = run, backbone
        self.key = digest(
            "image features and thumbnails",
            REVISIONS["features"],
            backbone.fingerprint,
            run.arithmetic,
        )
        self.store = ChunkStore(run.workspace.image_features / self.key[:24])
        self.rows: dict[str, int] = {}

    @cached_property
    def extractor(self) -> "Extractor":
        return load_extractor(self.run, self.backbone, middle=True)

    def groups(self) -> list[list[int]]:
        """The length of each block of the features. It is stored, to spare loading the backbone."""
        path = self.store.folder / "groups.json"
        if not path.exists():
            with replacing(path) as draft:
                draft.write_text(json.dumps(self.extractor.groups()))
        return list(json.loads(path.read_text()))

    def add_missing(self, files: dict[str, str], description: str) -> None:
        """`files` maps each image's content hash to its path. Under --force, none counts as cached."""
        with self.run.workspace.lock(self.key):
            if not self.run.force:
                for rows, hashes in self.store.pieces("hashes", self.store.end):
                    self.rows.update(zip(hashes.tolist(), rows, strict=True))
            if missing := {
                content: path for content, path in files.items() if content not in self.rows
            }:
                self._extract(missing, description)

    def _extract(self, files: dict[str, str], description: str) -> None:
        from fslcli.data.decode import open_picture, to_square

        spec, end = self.backbone.info.spec, self.store.end

        def load(path: str) -> tuple[np.ndarray, np.ndarray]:
            image = open_picture(path, spec.side, as_text(path))
            return to_square(image, spec.side, spec.fit), to_square(image, THUMBNAIL_SIDE, "squash")

        decoded = zip(files, thread_map(load, files.values()), strict=True)
        chunk_size = self.extractor.chunk_size()
        with progress(f"Reading the {description}", len(files), "image") as advance:
            while images := dict(islice(decoded, chunk_size)):
                squares, thumbnails = map(np.stack, zip(*images.values(), strict=True))
                features = self.extractor(SplitImages(squares), range(len(images)))
                for content, row in zip(images, features, strict=True):
                    check_finite(
                        row[None], as_text(files[content]), remedy="Try --precision float32."
                    )
                rows = range(end, end + len(images))
                hashes = np.array(list(images))
                self.store.save(
                    rows, {"hashes": hashes, "features": features, "thumbnails": thumbnails}
                )
                self.rows.update(zip(images, rows, strict=True))
                end = rows.stop
                advance(len(images))

    def thumbnails(self, hashes: list[str]) -> Blocks:
        """uint8 [image, 32, 32, 3]: each whole image, squashed."""
        return self.store.take("thumbnails", np.array([self.rows[content] for content in hashes]))

    def read(self, hashes: list[str], columns: slice) -> Blocks:
        """Some columns of the features of images that were added."""
        rows = np.array([self.rows[content] for content in hashes])
        return self.store.take("features", rows).columns(columns)
