"""What Python's `support=` and `unlabeled=` take. Images in memory become temporary files."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import count
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from fslcli.data.images.folders import as_text
from fslcli.data.labels.labelled import LabelledImage
from fslcli.data.labels.tables import IMAGE_COLUMNS, LABEL_COLUMNS, usual_column
from fslcli.errors import UserError, short_list
from fslcli.pipeline.predict.queries import Query, as_inputs, single_images
from fslcli.settings.images import Decoding, InputSettings

FORMS = (
    "Give a folder or a table, a list of those, (images, labels), pairs of an image and its label, "
    "{label: images}, or a torchvision or Hugging Face data set."
)


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def sources_of(support: Any) -> list[Any]:
    """A list of paths is several sources, as when --support is repeated."""
    if support is None or (isinstance(support, str) and not support):
        return []
    are_paths = isinstance(support, list | tuple) and all(map(is_path, support))
    return list(support) if are_paths else [support]


class ImageFiles:
    """The files last as long as this object."""

    def __init__(self, settings: InputSettings) -> None:
        self.settings, self._numbers = settings, count()

    def labelled(self, support: Any) -> list[LabelledImage]:
        pairs = self._pairs(support)
        labelled = ((images, _as_label(label)) for images, label in pairs)
        return [
            LabelledImage(path, name) for images, name in labelled for path in self._paths(images)
        ]

    def unlabelled(self, images: Any) -> list[str]:
        if is_path(images) and not Path(images).is_dir():
            raise UserError(f"--unlabeled needs a folder of images, and {images} is not one.")
        # The first path by name stands for identical files.
        rows = (self._image_of(row) for row in _rows(images))
        return sorted((path for image in rows for path in self._paths(image)), reverse=True)

    def _image_of(self, row: Any) -> Any:
        if isinstance(row, Mapping):
            return row[_column(row, self.settings.image_column, (*IMAGE_COLUMNS, "img"), "image")]
        return row[0] if isinstance(row, tuple) else row

    def _pairs(self, support: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(support, Mapping):
            yield from ((images, label) for label, images in support.items())
            return
        if isinstance(support, list | tuple) and len(support) == 2:
            images, given = support
            labels = list(
                np.ravel(given.tolist()) if hasattr(given, "tolist") else as_inputs(given)
            )
            if all(map(_is_label, labels)) and not _is_pair(labels):
                if len(paths := list(self._paths(images))) != len(labels):
                    raise UserError(
                        f"support has {len(paths):,} images and {len(labels):,} labels."
                    )
                yield from zip(paths, labels, strict=True)
                return
        # A torch Subset has its class names on the data set that it wraps.
        names = getattr(getattr(support, "dataset", support), "classes", None)
        for row in _rows(support):
            if isinstance(row, Mapping):
                column = _column(row, self.settings.label_column, LABEL_COLUMNS, "label")
                names = getattr(getattr(support, "features", {}).get(column), "names", None)
                row = self._image_of(row), row[column]
            if not (isinstance(row, list | tuple) and len(row) == 2):
                raise UserError(f"support has no labels in its {type(row).__name__}. {FORMS}")
            image, label = row
            if names and isinstance(label, Integral):
                if not 0 <= int(label) < len(names):
                    raise UserError(f"support has the label {label}, which names no class.")
                label = names[label]
            yield image, label

    @cached_property
    def _folder(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="fsl-")

    def _paths(self, images: Any) -> Iterator[str]:
        for image in single_images(images):
            if isinstance(image, Query):
                raise UserError(str(image.error))
            if isinstance(image, str):
                yield image
                continue
            number = next(self._numbers)
            path = Path(self._folder.name, "memory", str(number))
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(image if isinstance(image, bytes) else self._encoded(image, number))
            yield str(path)

    def _encoded(self, image: Any, number: int) -> bytes:
        import imagecodecs

        from fslcli.data.images.in_memory import from_memory

        decoding = Decoding(pixel_range=self.settings.value_range, finds_channels=True)
        pixels = np.asarray(from_memory(image, f"The image at index {number}", decoding))
        # 16 bits are kept, so that all images get one range of values, as files do.
        is_deep = (
            getattr(image, "mode", None) == "I;16" or str(getattr(image, "dtype", "")) == "uint16"
        )
        if is_deep and np.shape(image)[:2] == pixels.shape[:2]:
            pixels = np.ascontiguousarray(image)
        return bytes(imagecodecs.png_encode(pixels, level=1))


def _rows(images: Any) -> Iterable[Any]:
    """An ImageFolder gives its files, since its transform would prepare them a second time."""
    if hasattr(images, "samples") and hasattr(images, "classes"):
        return images.samples
    if (
        hasattr(images, "__getitem__")
        and hasattr(images, "__len__")
        and not isinstance(images, Iterable)
    ):
        return (images[row] for row in range(len(images)))
    return as_inputs(images)


def _column(row: Mapping[str, Any], chosen: str, usual: tuple[str, ...], what: str) -> str:
    columns = list(row)
    if chosen in columns:
        return chosen
    if chosen or (position := usual_column(columns, usual)) is None:
        raise UserError(
            f"Name the data set's {what} with the setting {what}_column: {short_list(columns)}"
        )
    return columns[position]


def _is_label(value: Any) -> bool:
    return isinstance(value, str | Integral | np.bool_)


def _is_pair(items: list[Any]) -> bool:
    """Whether these are a file and its label. Two such pairs look like (images, labels)."""
    return len(items) == 2 and is_path(items[0]) and Path(items[0]).is_file()


def _as_label(value: Any) -> str:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if not _is_label(value) or not str(value).strip():
        raise UserError(
            f"A label is a name or a whole number, and support has {value!r:.40}. {FORMS}"
        )
    return as_text(str(value))
