"""Finding the images in a folder, and counting what is skipped."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fslcli.errors import counted, short_list

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif"),
)
RAW_EXTENSIONS = (
    *(".3fr", ".arw", ".cr2", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos", ".nef"),
    *(".nrw", ".pef", ".sr2", ".srf", ".srw"),
)
"""Camera raw files start like a TIFF, but a TIFF decoder finds at most a preview in them."""
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_OTHER_SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0"
    rb"|....ftyp(avif|heic|heix|mif1)|P[1-6f]\s+(#.*\n)?\d+\s+\d+\s",
    re.DOTALL,
)
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
REJECTED_FOLDER, UNSURE_FOLDER = "_rejected", "_unsure"
"""`predict --sort-into` puts rejected and unsure images here, so neither is ever a class."""

Parts = tuple[str, ...]
"""The names of the folders that lead from a root to an image."""
Folders = dict[Parts, list[str]]
"""The paths of the images in each folder that has any."""


def as_text(name: str) -> str:
    """A file name as text, with accents composed, since macOS stores them separately.

    Bytes that are not UTF-8 become escapes such as \\xea, so that different names stay different.
    """
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def is_image(entry: os.DirEntry[str]) -> bool:
    """Whether a file starts like an image, or is named like one.

    A damaged image must get an error from the decoder, and not be skipped.
    """
    if has_image_suffix(entry.name):
        return True
    if entry.name.lower().endswith(RAW_EXTENSIONS) or not entry.is_file():
        return False
    try:
        with Path(entry.path).open("rb") as file:
            start = file.read(128)
    except OSError:
        return False
    return start.startswith(TIFF_SIGNATURES) or bool(_OTHER_SIGNATURES.match(start))


@dataclass
class Skipped:
    """What `walk` met besides images."""

    files: list[str] = field(default_factory=list)
    hidden: int = 0
    empty_folders: list[str] = field(default_factory=list)

    def notes(self) -> Iterator[str]:
        kinds = Counter(as_text(Path(path).suffix.lower()) or "no suffix" for path in self.files)
        if self.hidden:
            kinds["hidden or system"] = self.hidden
        if kinds:
            listing = short_list(f"{kind} ({count:,})" for kind, count in kinds.most_common())
            yield f"Skipped {counted(kinds.total(), 'file')} besides the images: {listing}"
        if self.empty_folders:
            listing = short_list(self.empty_folders)
            yield f"Skipped {counted(len(self.empty_folders), 'folder')} with no images: {listing}"


def walk(
    folder: str | Path, skipped: Skipped, parts: Parts = (), ancestors: tuple[str, ...] = ()
) -> Iterator[tuple[Parts, str]]:
    """Yield each image's folder names and path. Links are followed, unless they form a loop."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    is_empty = True
    for entry in entries:
        if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
            skipped.hidden += 1
        elif entry.is_dir():
            is_empty = False
            yield from walk(entry.path, skipped, (*parts, as_text(entry.name)), (*ancestors, real))
        elif is_image(entry):
            is_empty = False
            yield parts, entry.path
        else:
            skipped.files.append(entry.path)
    if is_empty and parts:
        skipped.empty_folders.append("/".join(parts))


def scan(root: Path, skipped: Skipped) -> Folders:
    folders: Folders = {}
    for parts, path in walk(root, skipped):
        folders.setdefault(parts, []).append(path)
    return folders
