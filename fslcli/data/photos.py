"""The user's own images: a support set from a folder or a table, and a pool without labels."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fslcli.data.folders import SYSTEM_FOLDERS, as_text, class_folders, walk
from fslcli.data.layouts import SPLIT_NAMES
from fslcli.data.lists import read_list
from fslcli.errors import UserError, short_list
from fslcli.runtime.progress import note
from fslcli.runtime.threads import thread_map
from fslcli.settings.episodes import MAX_WAYS

MAX_SUPPORT = 50_000
UNLABELLED = "unlabelled"


@dataclass(frozen=True)
class Photos:
    """In the order of class and content, so that neither file names nor a table's order change a result."""

    paths: list[str]
    hashes: list[str]
    labels: np.ndarray
    classes: list[str]

    @property
    def names(self) -> list[str]:
        """The paths' last two parts, which is all that a classifier file tells of its maker's disk."""
        return [as_text("/".join(Path(path).parts[-2:])) for path in self.paths]


def content_hash(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _photos(pairs: list[tuple[str, str]]) -> Photos:
    """A file that stands twice in one class counts once, since its copy would flatter the held-out accuracy."""
    hashes = thread_map(content_hash, (path for path, _ in pairs))
    unique = {
        (name, content): path
        for content, (path, name) in sorted(zip(hashes, pairs, strict=True), reverse=True)
    }
    rows, classes = sorted(unique), sorted({name for name, _ in unique})
    positions = {name: position for position, name in enumerate(classes)}
    labels = np.array([positions[name] for name, _ in rows])
    return Photos([unique[row] for row in rows], [content for _, content in rows], labels, classes)


def labelled_images(source: Path) -> list[tuple[str, str]]:
    """Each image's path and class, from class folders or a table."""
    if not source.exists():
        raise UserError(
            f"{source} does not exist. Give a folder with a folder for each class, or a CSV file."
        )
    if source.is_file():
        return read_list(source, source.parent, Path())
    folders = class_folders(source)
    if all(len(parts) > 1 and parts[0].lower() in SPLIT_NAMES for parts in folders):
        raise UserError(
            f"{source} holds the splits {short_list(sorted({parts[0] for parts in folders}))}. Give one of them."
        )
    pairs = [(path, "/".join(parts)) for parts, paths in folders.items() for path in paths]
    used = {Path(paths[0]).relative_to(source).parts[0] for paths in folders.values()}
    others = (
        each.name
        for each in sorted(source.iterdir())
        if each.is_dir() and not each.name.startswith(".")
    )
    if empty := [
        as_text(name) for name in others if name not in used and name not in SYSTEM_FOLDERS
    ]:
        note(f"These folders hold no images, and are not classes: {short_list(empty)}")
    return pairs


def read_support(source: Path) -> Photos:
    pairs = labelled_images(source)
    classes = sorted({name for _, name in pairs})
    if not 2 <= len(classes) <= MAX_WAYS:
        raise UserError(
            f"A classifier needs from 2 to {MAX_WAYS:,} classes, and {source} has {len(classes):,}."
        )
    if len(pairs) > MAX_SUPPORT:
        raise UserError(
            f"A support set may have {MAX_SUPPORT:,} images, and {source} has {len(pairs):,}."
        )
    spellings = Counter(name.casefold() for name in classes)
    if source.is_file() and (
        alike := [f"'{name}'" for name in classes if spellings[name.casefold()] > 1]
    ):
        raise UserError(
            f"In {source}, the labels {short_list(alike)} differ only in case. Spell each class one way."
        )
    return _photos(pairs)


def read_pool(folder: Path) -> Photos:
    if not folder.is_dir() or not (pairs := [(path, UNLABELLED) for _, path in walk(folder)]):
        raise UserError(f"--unlabeled needs a folder of images, and {folder} is none.")
    return _photos(pairs)
