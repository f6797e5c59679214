"""Finding the images in a folder."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from fslcli.errors import UserError, short_list
from fslcli.runtime.progress import note

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif"),
)
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def as_text(name: str) -> str:
    """A file name as printable text. macOS spells accents apart, and Linux allows bytes that are no text."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))


def walk(
    folder: str | Path, parts: tuple[str, ...] = (), above: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each image's folder names below `folder`, and its path. Links are followed, except in circles."""
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
            continue
        if entry.is_dir():
            yield from walk(entry.path, (*parts, as_text(entry.name)), (*above, real))
        elif entry.name.lower().endswith(EXTENSIONS):
            yield parts, entry.path


def class_folders(root: Path) -> dict[tuple[str, ...], list[str]]:
    """The images of each class, by its folder names less those that all classes share."""
    found: dict[tuple[str, ...], list[str]] = {}
    for parts, path in walk(root):
        found.setdefault(parts, []).append(path)
    loose = found.pop((), [])
    if not found:
        cause = "has its images outside any class folder" if loose else "holds no images"
        raise UserError(f"{root} {cause}. Expected <class>/<image>, with a folder for each class.")
    if loose:
        note(f"Passing over images outside any class folder: {short_list(map(as_text, loose), 3)}")
    # Folders inside one that holds images are part of its class.
    classes: dict[tuple[str, ...], list[str]] = {}
    for parts, paths in found.items():
        outermost = next(
            parts[:depth] for depth in range(1, len(parts) + 1) if parts[:depth] in found
        )
        classes.setdefault(outermost, []).extend(paths)
    shortest = min(map(len, classes))
    shared = next(
        (depth for depth in range(shortest) if len({parts[depth] for parts in classes}) > 1),
        shortest - 1,
    )
    return {parts[shared:]: paths for parts, paths in classes.items()}
