"""Image sets in Parquet files, as Hugging Face's `datasets` writes them."""

import atexit
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fslcli.data.images.folders import as_text, has_image_suffix
from fslcli.data.labels.split_names import parse_split, part_in
from fslcli.data.labels.tables import LABEL_COLUMNS, NotALabelTable, column_called, usual_column
from fslcli.errors import UserError, counted, short_list
from fslcli.settings.images import TableSettings

ROWS_PER_BATCH = 64


class StoredImage(NamedTuple):
    content: bytes
    name: str
    """The shard and row, and the image's file name if that is stored."""
    label: str
    part: str


def shards_among(files: Iterable[str]) -> list[Path]:
    return [Path(path) for path in files if path.lower().endswith(".parquet")]


def stored_images(
    shards: list[Path], columns: TableSettings, notes: list[str]
) -> Iterator[StoredImage]:
    """The labelled images, a few rows at a time."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(
            f"{shards[0]} is a Parquet file, which needs the extra `parquet`: pip install pyarrow"
        ) from None
    # A shard is called train-00000-of-00002.parquet, or train/0000.parquet.
    parts = [part_in([re.sub(r"-\d+-of-.*", "", path.stem), path.parent.name]) for path in shards]
    homes = {
        path.parent.parent if parse_split(path.parent.name).split else path.parent
        for path in shards
    }
    if len(homes) > 1:
        raise UserError(f"{short_list(sorted(homes))} each hold a data set. Give one of them.")
    unlabelled = 0
    for path, part in zip(shards, parts, strict=True):
        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                image, label, names = _columns(path, file.schema_arrow, columns)
                batches = file.iter_batches(ROWS_PER_BATCH, columns=[image, label])
                for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                    # A hidden label, as in a contest's test split, is -1.
                    if row[label] in (None, "") or (names and row[label] == -1):
                        unlabelled += 1
                        continue
                    content, name = _image(f"{as_text(path.stem)} row {number}", row[image])
                    text = names[row[label]] if names else row[label]
                    yield StoredImage(content, name, str(text), part)
        except (pyarrow.ArrowException, OSError, ValueError, IndexError, TypeError) as error:
            raise UserError(f"{path} cannot be read as a Parquet image set: {error}") from None
    if unlabelled:
        notes.append(f"Left out {counted(unlabelled, 'row')} without a label.")


def _image(row: str, cell: Any) -> tuple[bytes, str]:
    stored = cell if isinstance(cell, dict) else {"bytes": cell}
    if not stored["bytes"]:
        raise ValueError(f"{row} holds no image. Save the set with its images embedded.")
    name = re.sub(r"[^\w.-]", "_", Path(stored.get("path") or "").name)[-50:]
    return stored["bytes"], f"{row} {name}" if has_image_suffix(name) else row


def _columns(path: Path, schema: Any, columns: TableSettings) -> tuple[str, str, list[str]]:
    """The columns of images and of labels, and the classes' names if the labels are numbers."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features") or {}
    named = {
        name: feature["names"]
        for name, feature in features.items()
        if isinstance(feature, dict) and "names" in feature
    }
    images = [field.name for field in schema if "binary" in str(field.type)]
    flat = [
        field.name for field in schema if field.name not in images and not field.type.num_fields
    ]
    usual = usual_column(flat, LABEL_COLUMNS)

    def choose(setting: str, fitting: list[str], allowed: list[str]) -> str:
        if asked := getattr(columns, setting):
            return allowed[column_called(allowed, asked, path)]
        if not fitting:
            raise NotALabelTable(
                f"{path} is a Parquet file with the columns {short_list(schema.names, 20)}. It "
                "needs one that holds the images, and one with a class for each. Save a list of "
                "paths as CSV."
            )
        if len(fitting) > 1:
            raise UserError(
                f"Several columns of {path} fit: {short_list(map(repr, fitting), 20)}. Choose one "
                f"with --set {setting}=NAME."
            )
        return fitting[0]

    image = choose("image_column", images, images)
    likely = (list(named) or flat) if usual is None else [flat[usual]]
    label = choose("label_column", likely, flat)
    return image, label, named.get(label, [])


def unpacked(images: Iterable[StoredImage]) -> Iterator[tuple[str, StoredImage]]:
    """Each image with a file that lasts as long as this process."""
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="fsl-"), ignore_errors=True)
    for image in images:
        (path := Path(folder, image.part or "all", image.name)).parent.mkdir(exist_ok=True)
        path.write_bytes(image.content)
        yield str(path), image
