"""Features files, and the images behind their rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fslcli.errors import UserError
from fslcli.store.hdf5 import File, in_blocks
from fslcli.store.workspace import Workspace


def check_finite(features: np.ndarray, where: object, first_row: int = 0, remedy: str = "Extract them again.") -> None:
    for block in in_blocks(features):
        if not (finite := np.isfinite(block).all(1)).all():
            raise UserError(f"{where}: the features of row {first_row + finite.argmin()} are NaN or infinite. {remedy}")
        first_row += len(block)


def dataset_of(file: File) -> str:
    return str(file.about.get("dataset", file.path.stem))


@dataclass(frozen=True)
class FeatureSplit:
    file: File
    name: str

    @property
    def exists(self) -> bool:
        return f"{self.name}/features" in self.file.shapes

    def require(self, remedy: str) -> "FeatureSplit":
        if not self.exists:
            raise UserError(f"{self.file.path} has no {self.name} split. {remedy}")
        return self

    @cached_property
    def features(self) -> np.ndarray:
        features = self.file.map(f"{self.name}/features")
        if features.ndim != 2 or features.dtype.kind not in "fiu" or 0 in features.shape:
            raise UserError(f"{self.file.path}: /{self.name}/features should be numbers of the shape [n, d].")
        features = features.astype(np.float32, copy=False)
        if not self.file.intact:  # Ours were checked as they were written.
            check_finite(features, f"{self.file.path}, {self.name} split")
        return features

    @cached_property
    def classes(self) -> list[str]:
        return self.file.read_names(f"{self.name}/classes")

    @cached_property
    def labels(self) -> np.ndarray:
        labels = self.file.read(f"{self.name}/labels")
        fits = (
            labels.shape == self.file.shapes[f"{self.name}/features"][:1] and labels.dtype.kind in "iu" and labels.size
        )
        if not fits or labels.min() < 0 or labels.max() >= len(self.classes):
            raise UserError(
                f"{self.file.path}: /{self.name}/labels should give each row's position in /{self.name}/classes."
            )
        return labels.astype(np.int64)

    @property
    def identity(self) -> str:
        """Equal for the same images in the same rows, whichever backbone saw them."""
        stated = self.file.about.get("identity", {}).get(self.name)
        return str(stated) if stated and self.file.intact else f"{self.file.fingerprint} {self.name}"

    def images(self, workspace: Workspace) -> "SplitImages":
        source = workspace.input_of(self.file, "base_images" if self.name == "base" else "images")
        rows = self.file.read(f"{self.name}/rows") if f"{self.name}/rows" in self.file.shapes else None
        return SplitImages(source.map(f"{self.name}/images"), rows)


@dataclass(frozen=True)
class SplitImages:
    stored: np.ndarray
    rows: np.ndarray | None
    """Each feature row's place in `stored`, where classes were dropped."""

    def places(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.rows is None else self.rows[rows]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.stored[self.places(rows)]
