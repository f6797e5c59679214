"""Recognising a data set from its files. docs/data.md lists the layouts."""

import json
import os
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fslcli.data.catalog import CATALOG, plain, published_splits
from fslcli.data.folders import as_text, class_folders, walk
from fslcli.data.lists import read_list
from fslcli.data.pickles import check_data_file, entry, load_pickle
from fslcli.errors import UserError, short_list
from fslcli.settings.images import MAX_PIXELS, SPLITS

if TYPE_CHECKING:
    from fslcli.data.decode import Picture

SPLIT_NAMES = {
    "train": "base",
    "base": "base",
    "val": "val",
    "valid": "val",
    "validation": "val",
} | {
    "test": "novel",
    "novel": "novel",
}
_SPLIT_PATTERNS = {"base": "train|base", "val": "val|valid|validation", "novel": "test|novel"}


class Item(NamedTuple):
    split: str
    """Empty where the files do not say."""
    name: str
    picture: "Picture"
    origin: object = None
    """What to call an image that is not a file of its own."""


@dataclass(frozen=True)
class Layout:
    files: list[str]
    """Every file that the content depends on."""
    items: Callable[[], Iterable[Item]]
    """Gives a list where that is cheap, so that the classes can be checked before any image is decoded."""


def recognise(root: Path, name: str | None) -> Layout:
    """`name` is that of a catalogued set, or None for the user's own."""
    if not root.is_dir():
        raise UserError(
            f"{root} is not a folder. Give the folder that holds the data set, unpacked."
        )
    for reader in (
        _cifar_batches,
        _split_pickles,
        _mini_caches,
        _tiered_files,
        _csv_lists,
        _json_lists,
        _imagenet,
    ):
        if layout := reader(root, name):
            return layout
    if name:
        for spelling in CATALOG[name].spellings:
            inner = [
                each
                for each in sorted(root.iterdir())
                if each.is_dir() and plain(each.name).startswith(spelling)
            ]
            if inner:
                return recognise(inner[0], name)
    return _folders(root / "images" if name == "cub" and (root / "images").is_dir() else root, name)


def _by_split(root: Path, pattern: str, whole: bool) -> dict[str, Path]:
    """The files named as `pattern`, where {} stands for a split. With `whole`, one split calls for all three."""
    names = sorted(each.name for each in root.iterdir())
    found = {
        split: root / each
        for split, words in _SPLIT_PATTERNS.items()
        for each in names
        if re.fullmatch(pattern.replace("{}", f"({words})"), each)
    }
    if found and whole and (lacking := [split for split in SPLITS if split not in found]):
        raise UserError(
            f"{root} has {short_list(each.name for each in found.values())}, but no such file for the {lacking[0]} split."
        )
    return found


def _from_files(
    files: dict[str, Path], read: Callable[[str, Path], Iterator[Item]], *more: Path
) -> Layout | None:
    def items() -> Iterator[Item]:
        for (
            split,
            path,
        ) in files.items():  # Each file's contents are let go before the next is read.
            yield from read(split, path)

    return Layout([*map(str, files.values()), *map(str, more)], items) if files else None


def _pixels(array: Any, path: Path) -> np.ndarray:
    if not (
        isinstance(array, np.ndarray)
        and array.dtype == np.uint8
        and array.ndim == 4
        and array.shape[3] == 3
    ):
        raise UserError(
            f"{path} should hold images as a uint8 array [n, height, width, 3], and does not."
        )
    return array


def _labelled(
    split: str, pictures: Iterable[Any], count: int, labels: Any, names: dict[int, Any], path: Path
) -> Iterator[Item]:
    labels = np.asarray(labels)
    if labels.shape != (count,) or labels.dtype.kind not in "iu":
        raise UserError(
            f"{path} has {count:,} images, but its labels are {labels.dtype} of shape {labels.shape}."
        )
    for row, (label, picture) in enumerate(zip(labels.tolist(), pictures, strict=True)):
        # Numbers may repeat across splits. A copy lets the file's array go while this image is still in flight.
        name = names.get(label, f"{split}#{label}")
        picture = picture.copy() if isinstance(picture, np.ndarray) else picture
        yield Item(
            split,
            name.decode() if isinstance(name, bytes) else str(name),
            picture,
            f"{path}, image {row}",
        )


def _cifar_batches(root: Path, name: str | None) -> Layout | None:
    if not ((root / "meta").is_file() and (root / "train").is_file()):
        return None

    def read(_: str, path: Path) -> Iterator[Item]:
        names = entry(load_pickle(root / "meta"), root / "meta", "fine_label_names")
        table = load_pickle(path)
        rows = np.asarray(entry(table, path, "data"))
        images = _pixels(
            rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            if rows.shape[1:] == (3072,)
            else None,
            path,
        )
        return _labelled(
            "", images, len(images), entry(table, path, "fine_labels"), dict(enumerate(names)), path
        )

    check_data_file(root / "test")
    return _from_files({part: root / part for part in ("train", "test")}, read, root / "meta")


def _split_pickles(root: Path, name: str | None) -> Layout | None:
    def read(split: str, path: Path) -> Iterator[Item]:
        table = load_pickle(path)
        images = _pixels(entry(table, path, "data"), path)
        names = {label: each for each, label in table.get("catname2label", {}).items()}
        return _labelled(split, images, len(images), entry(table, path, "labels"), names, path)

    prefixes = {"cifar-fs": "CIFAR_FS_", "fc100": "FC100_", "mini": "miniImageNet_category_split_"}
    for prefix in [*(each for key, each in prefixes.items() if name in (key, None)), ""]:
        # train_phase_val and train_phase_test hold further images of the base classes.
        if files := _by_split(root, prefix + r"{}((?<=train)_phase_train)?\.pickle", bool(name)):
            return _from_files(files, read)
    return None


def _mini_caches(root: Path, name: str | None) -> Layout | None:
    def read(split: str, path: Path) -> Iterator[Item]:
        table = load_pickle(path)
        images, classes = (
            _pixels(entry(table, path, "image_data"), path),
            entry(table, path, "class_dict"),
        )
        rows = [row for each in classes.values() for row in each]
        if not all(0 <= row < len(images) for row in rows):
            raise UserError(f"{path}: class_dict names rows that image_data does not have.")
        labels = np.repeat(np.arange(len(classes)), [len(each) for each in classes.values()])
        return _labelled(
            split, (images[row] for row in rows), len(rows), labels, dict(enumerate(classes)), path
        )

    if name not in ("mini", None):
        return None
    return _from_files(_by_split(root, r"mini-imagenet-cache-{}\.pkl", bool(name)), read)


def _npz_images(path: Path) -> tuple[int, Iterator[np.ndarray]]:
    """The images of an .npz, read one by one: tiered's base split would take 9.5 GB at once."""
    check_data_file(path)

    def stream() -> Iterator[Any]:
        try:
            with zipfile.ZipFile(path) as archive, archive.open("images.npy") as member:
                old = np.lib.format.read_magic(member) == (1, 0)
                header = (
                    np.lib.format.read_array_header_1_0
                    if old
                    else np.lib.format.read_array_header_2_0
                )
                shape, by_column, dtype = header(member)
                _pixels(None if by_column else np.empty((0, *shape[1:]), dtype), path)
                if shape[1] * shape[2] > MAX_PIXELS:
                    raise UserError(
                        f"{path} has images of more than {MAX_PIXELS // 10**6} megapixels."
                    )
                yield shape[0]
                for _ in range(shape[0]):
                    # The arrays were written by OpenCV, blue first.
                    yield np.frombuffer(member.read(shape[1] * shape[2] * 3), np.uint8).reshape(
                        shape[1:]
                    )[..., ::-1]
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
            raise UserError(
                f"{path} is not a whole .npz with an array 'images': {error}."
            ) from None

    images = stream()
    return next(images), images


def _tiered_files(root: Path, name: str | None) -> Layout | None:
    def labels_of(path: Path) -> Path:
        return path.with_name(path.name.partition("_images")[0] + "_labels.pkl")

    def read(split: str, path: Path) -> Iterator[Item]:
        table = load_pickle(labels_of(path))
        labels = entry(table, labels_of(path), "label_specific", "labels")
        listed = list(table.get("label_specific_str", ()))
        # ImageNet has two classes called "crane" and two called "maillot".
        names = {
            label: each if listed.count(each) == 1 else f"{each}#{label}"
            for label, each in enumerate(listed)
        }
        if path.suffix == ".npz":
            count, images = _npz_images(path)
            return _labelled(split, images, count, labels, names, path)
        encoded = load_pickle(path)
        if not isinstance(encoded, list) or not all(
            isinstance(each, np.ndarray | bytes) for each in encoded
        ):
            raise UserError(f"{path} should hold a list of encoded images, and does not.")
        return _labelled(
            split, (bytes(each) for each in encoded), len(encoded), labels, names, path
        )

    for ending in (r"_images_png\.pkl", r"_images\.npz") if name in ("tiered", None) else ():
        if files := _by_split(root, "(tiered-imagenet-)?{}" + ending, bool(name)):
            for path in files.values():
                check_data_file(labels_of(path))
            return _from_files(files, read, *map(labels_of, files.values()))
    return None


def _listed(items: list[Item], *lists: Path) -> Layout:
    return Layout([*map(str, lists), *(str(item.picture) for item in items)], lambda: items)


def _csv_lists(root: Path, name: str | None) -> Layout | None:
    if not (tables := _by_split(root, r"{}\.csv", bool(name))):
        return None
    rows = {split: read_list(table, root / "images", root) for split, table in tables.items()}
    return _listed(
        [Item(split, label, path) for split in rows for path, label in rows[split]],
        *tables.values(),
    )


def _json_lists(root: Path, name: str | None) -> Layout | None:
    if not (tables := _by_split(root, r"{}\.json", bool(name))):
        return None
    # The lists hold absolute paths from another machine, so an image is known by its last two parts.
    present = {tuple(map(as_text, Path(path).parts[-2:])): path for _, path in walk(root)}
    items = []
    for split, path in tables.items():
        check_data_file(path)
        try:
            table = json.loads(path.read_bytes())
            pairs = list(
                zip(
                    entry(table, path, "image_names"),
                    entry(table, path, "image_labels"),
                    strict=True,
                )
            )
            tails = [
                (tuple(re.split(r"[\\/]+", unicodedata.normalize("NFC", image))[-2:]), int(label))
                for image, label in pairs
            ]
        except (ValueError, TypeError, OverflowError) as error:
            raise UserError(
                f"{path} is not JSON with equally long lists image_names and image_labels: {error}."
            ) from None
        # label_names is not indexed alike in all such files; a folder that holds just one label names it for sure.
        folders = {(tail[0], label) for tail, label in tails}
        by_folder = (
            len(folders) == len({each for each, _ in folders}) == len({each for _, each in folders})
        )
        for tail, label in tails:
            if tail not in present:
                raise UserError(f"{path} lists {'/'.join(tail)}, which is nowhere under {root}.")
            items.append(Item(split, tail[0] if by_folder else f"{split}#{label}", present[tail]))
    return _listed(items, *tables.values())


def _imagenet(root: Path, name: str | None) -> Layout | None:
    wanted = published_splits(name) if name in ("mini", "tiered") else {}
    if not wanted or not all((root / "train" / each).is_dir() for each in wanted):
        return None
    return _listed(
        [Item("", each, path) for each in wanted for _, path in walk(root / "train" / each)]
    )


def _folders(root: Path, name: str | None) -> Layout:
    classes = class_folders(root)
    has_splits = all(len(parts) > 1 and parts[0].lower() in SPLIT_NAMES for parts in classes)
    # Published class names are the last folder's, or the alphabet's and the character's.
    first = (-2 if name == "omniglot" else -1) if name else int(has_splits)
    return _listed(
        [
            Item(SPLIT_NAMES[parts[0].lower()] if has_splits else "", "/".join(parts[first:]), path)
            for parts, paths in classes.items()
            for path in paths
        ]
    )


def signature(files: Iterable[str], root: Path) -> Iterator[str]:
    """What changes when any file does."""
    prefix = len(str(root))
    for path in files:
        status = os.stat(path)  # noqa: PTH116 (twice as fast, over a million files)
        yield f"{path[prefix:]!a} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
