"""Images and features files, whose rows come in splits."""

from functools import cached_property
from typing import Any

import numpy as np

from fslcli.errors import UserError
from fslcli.settings.images import SPLITS
from fslcli.store.file import File
from fslcli.store.hdf5 import in_blocks
from fslcli.store.info import BackboneInfo, FeaturesInfo, ImagesInfo
from fslcli.store.kinds.base import Group, Stored, TypedFile, optional
from fslcli.store.kinds.networks import KeptImages

OVERLAP_CAVEAT = "overlap allowed"


class ImageSplit(Group):
    images = Stored(File.map)
    labels = Stored(File.read)
    parts = Stored(optional(File.read))
    """0 for training, 1 for validation and 2 for test, if the parts share their classes."""
    readable = Stored(File.read)
    """For a user's own images, each row's position among the files that were found."""

    @cached_property
    def class_names(self) -> list[str]:
        return self.file.read_names(f"{self.name}/classes")


class ImagesFile(TypedFile[ImagesInfo]):
    KIND, INFO = "images", ImagesInfo

    @property
    def identities(self) -> dict[str, str]:
        """It is empty for a user's support set."""
        return self.info.identity or {}

    @property
    def is_support(self) -> bool:
        return "novel/readable" in self.shapes

    @property
    def splits(self) -> list[str]:
        return [split for split in SPLITS if f"{split}/images" in self.shapes]

    def split(self, name: str) -> ImageSplit:
        return ImageSplit(self, name)

    @property
    def side(self) -> int:
        """The side that the images are stored at."""
        return self.shapes[f"{self.splits[0]}/images"][1]


class FeaturesFile(TypedFile[FeaturesInfo]):
    KIND, INFO = "features", FeaturesInfo

    def _stated_info(self) -> dict[str, Any]:
        # A user may write features by hand, with no attributes but `kind` and `format_version`.
        return self.about if self.stated_fingerprint else {"dataset": self.path.stem} | self.about

    @property
    def backbone(self) -> BackboneInfo | None:
        return self.info.backbone

    @property
    def is_support(self) -> bool:
        return bool(self.info.is_support)

    @property
    def caveats(self) -> list[str]:
        if self.info.caveats is None and self.settings.get("overlap") == "allow":
            return [OVERLAP_CAVEAT]  # Files from 1.0.0 have only the setting.
        return self.info.caveats or []

    @property
    def splits(self) -> list[str]:
        return [split for split in SPLITS if f"{split}/features" in self.shapes]

    @property
    def rejected(self) -> KeptImages:
        """The photos that a user marked as of no class."""
        return KeptImages(self, "rejected")

    @property
    def has_parts(self) -> bool:
        return "novel/parts" in self.shapes

    def require_split(self, name: str, remedy: str = "") -> None:
        """`remedy` ends the message if the file has no such split."""
        if name not in self.splits:
            raise UserError(f"{self.path} has no {name} split. {remedy}".strip())

    def split(self, name: str, remedy: str = "") -> "FeatureSplit":
        self.require_split(name, remedy)
        return FeatureSplit(self, name)


class FeatureSplit(Group):
    file: FeaturesFile

    rows = Stored(optional(File.read))
    """Each row's position in the images file, if some were dropped."""
    parts = Stored(optional(File.read))
    middle = Stored(optional(File.map))
    paths = Stored(File.read_names)
    """This and the following arrays are only in a file of a user's own images."""
    hashes = Stored(optional(File.read_names))
    thumbnails = Stored(optional(File.map))
    perceptual_hashes = Stored(optional(File.read))
    extremes = Stored(optional(File.read))
    earlier_originals = Stored(optional(File.read))
    """For photos that have no perceptual hash, the copies that 1.1.0 found. Others are negative."""

    def read_middle(self, rows: slice) -> np.ndarray:
        """Unlike `middle`, this leaves no part of the file in the process's memory."""
        return self.file.read(f"{self.name}/middle", rows)

    @cached_property
    def features(self) -> np.ndarray:
        features = self.file.map(f"{self.name}/features")
        if features.ndim != 2 or features.dtype.kind not in "fiu" or 0 in features.shape:
            raise UserError(
                f"{self.file.path}: /{self.name}/features should be numbers of the shape [n, d]."
            )
        features = features.astype(np.float32, copy=False)
        if not self.file.intact:  # An intact file was checked when it was written.
            check_finite(features, f"{self.file.path}, {self.name} split")
        return features

    @cached_property
    def class_names(self) -> list[str]:
        return self.file.read_names(f"{self.name}/classes")

    @cached_property
    def labels(self) -> np.ndarray:
        labels = self.file.read(f"{self.name}/labels")
        one_per_row = labels.shape == self.file.shapes[f"{self.name}/features"][:1]
        is_valid = one_per_row and labels.size and labels.dtype.kind in "iu"
        if not is_valid or labels.min() < 0 or labels.max() >= len(self.class_names):
            raise UserError(
                f"{self.file.path}: /{self.name}/labels should give each row's position in "
                f"/{self.name}/classes."
            )
        return labels.astype(np.int64)

    @property
    def identity(self) -> str:
        """Equal for the same images in the same rows, whichever backbone saw them."""
        stated = self.file.info.identity.get(self.name)
        return stated if stated and self.file.intact else f"{self.file.fingerprint} {self.name}"


def check_finite(
    features: np.ndarray, where: object, first_row: int = 0, remedy: str = "Extract them again."
) -> None:
    for block in in_blocks(features):
        if not (finite := np.isfinite(block).all(1)).all():
            row = first_row + finite.argmin()
            raise UserError(f"{where}: the features of row {row} are NaN or infinite. {remedy}")
        first_row += len(block)
