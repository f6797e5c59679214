"""A folder for each class, filled with copies or links. Nothing in it is ever moved or replaced."""

import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fslcli.data.images.folders import (
    REJECTED_FOLDER,
    SYSTEM_FOLDERS,
    UNSURE_FOLDER,
    Skipped,
    as_text,
    walk,
)
from fslcli.data.labels.photos import content_hash
from fslcli.errors import UserError, counted, short_list
from fslcli.store.file import digest
from fslcli.store.workspace import locked

MAX_NAME_BYTES, MAX_DEPTH = 240, 8
"""File systems allow 255 bytes in a name, and a number may have to be added."""
_UNSAFE = r"[\x00-\x1f\x7f/]|^\."  # A leading dot would hide the folder, or lead upwards.
_UNSAFE_ON_WINDOWS = r'[\\:*?"<>|]|[. ]$|^(?=(?i:con|prn|aux|nul|com\d|lpt\d)(\.|$)).'


class SortedFolder:
    """Images that the folder held at the start stay where they are, so corrections last."""

    def __init__(self, root: Path, classes: Sequence[str], link: bool) -> None:
        if root.exists() and not root.is_dir():
            raise UserError(f"--sort-into needs a folder, and {root} is a file.")
        self.root, self.link, self._draft = root, link, root / ".fsl-draft"
        self.folders = folder_names(classes)
        for name in (*self.folders.values(), REJECTED_FOLDER, UNSURE_FOLDER):
            self._check_inside(root / name)
        self.placed, self.already_there = Counter[str](), 0
        self._is_made = False
        self._earlier_by_size: dict[int, list[str]] = {}
        self._earlier_hashes: set[str] = set()
        # Names are unique across the folders, so that no correction by hand meets a namesake.
        self._taken: set[str] = set()
        self._last_number: dict[str, int] = {}

    @contextmanager
    def filling(self) -> Iterator[None]:
        """One command at a time, which sees all that the one before has put here."""
        key = digest(str(self.root.resolve()), os.path.expanduser("~"))  # noqa: PTH111
        with locked(Path(tempfile.gettempdir(), f"fsl-{key[:24]}.lock")):
            self._draft.unlink(missing_ok=True)
            for _, path in walk(self.root, Skipped()) if self.root.exists() else ():
                self._taken.add(_folded(Path(path).name))
                if Path(path).is_file():
                    self._earlier_by_size.setdefault(Path(path).stat().st_size, []).append(path)
            yield

    def _check_inside(self, folder: Path) -> None:
        if not folder.resolve().is_relative_to(self.root.resolve()):
            raise UserError(
                f"{folder} leads outside {self.root} through a link. Remove the link, or sort "
                "into another folder."
            )
        if os.path.lexists(folder) and not folder.is_dir():
            raise UserError(f"{folder} is a file, and a class needs that name for its folder.")

    def add(self, path: str, label: str | None, is_unsure: bool = False) -> None:
        """`label` is None for a rejected image."""
        source = Path(path)
        if not source.is_file():
            raise UserError(f"{as_text(path)} is a pipe or is gone, so it cannot be sorted.")
        if self._was_there(source):
            self.already_there += 1
            return
        if not self._is_made:  # Every class gets its folder, for images to be moved into.
            for name in self.folders.values():
                (self.root / name).mkdir(parents=True, exist_ok=True)
            self._is_made = True
        if label is None:
            name = REJECTED_FOLDER
        else:
            name = UNSURE_FOLDER if is_unsure else self.folders[label]
        folder = self.root / name
        folder.mkdir(exist_ok=True)
        while not self._create(source, folder / self._free_name(source)):
            pass
        self.placed[name] += 1

    def _was_there(self, source: Path) -> bool:
        size = source.stat().st_size
        if size not in self._earlier_by_size:
            return False
        self._earlier_hashes.update(map(content_hash, self._earlier_by_size[size]))
        self._earlier_by_size[size].clear()
        return content_hash(source) in self._earlier_hashes

    def _free_name(self, source: Path) -> str:
        """The file's own name, or else NAME-2, NAME-3 and so on."""
        suffix = _shortened(source.suffix, 16)
        stem = _shortened(source.stem.lstrip(".") or "image", MAX_NAME_BYTES - 16)
        name = stem + suffix
        key = _folded(name)
        while _folded(name) in self._taken:
            self._last_number[key] = self._last_number.get(key, 1) + 1
            name = f"{stem}-{self._last_number[key]}{suffix}"
        self._taken.add(_folded(name))
        return name

    def _create(self, source: Path, target: Path) -> bool:
        """False if the name is taken. A copy gets its name only once it is whole."""
        if os.path.lexists(target):
            return False
        if self.link:
            target.symlink_to(source.resolve())
            return True
        try:
            shutil.copyfile(source, self._draft)
            status = source.stat()
            os.utime(self._draft, ns=(status.st_atime_ns, status.st_mtime_ns))
            self._draft.rename(target)
        finally:
            self._draft.unlink(missing_ok=True)
        return True

    def notes(self) -> Iterator[str]:
        verb = "Linked" if self.link else "Copied"
        apart = "".join(
            f", {self.placed[name]:,} of them into {name}/"
            for name in (REJECTED_FOLDER, UNSURE_FOLDER)
            if self.placed[name]
        )
        count = counted(self.placed.total(), "image")
        yield f"{verb} {count} into {as_text(str(self.root))}{apart}."
        if self.already_there:
            yield f"Left out {counted(self.already_there, 'image')} that it already held."
        if renamed := [f"{a} as {b}" for a, b in self.folders.items() if a != b]:
            yield f"Some class names cannot be folder names: {short_list(renamed, 20)}"


def folder_names(classes: Sequence[str]) -> dict[str, str]:
    """Each class's folder, relative to the root. Wherever it can, it reads back as the class.

    birds/owl becomes nested folders. What a folder's name cannot hold is escaped as in a URL.
    """
    unsafe = re.compile(f"{_UNSAFE}|{_UNSAFE_ON_WINDOWS}" if os.name == "nt" else _UNSAFE)
    reserved = {_folded(name) for name in (REJECTED_FOLDER, UNSURE_FOLDER, *SYSTEM_FOLDERS)}

    def escaped(part: str) -> str:
        part = unsafe.sub(lambda match: f"%{ord(match[0]):02X}", part)
        if _folded(part) in reserved:
            part = f"%{ord(part[0]):02X}{part[1:]}"
        return _shortened(part, MAX_NAME_BYTES) or "%00"

    folded_classes, taken = set(map(_folded, classes)), set()
    folders = {}
    # Classes that need no escape choose first, and so keep their names.
    for name in sorted(classes, key=lambda name: escaped(name) != name):
        parts = name.split("/")
        parents = {_folded("/".join(parts[:depth])) for depth in range(1, len(parts))}
        # Inside another class's folder, it would be read as part of that class.
        can_nest = len(parts) <= MAX_DEPTH and parents.isdisjoint(folded_classes)
        is_plain = can_nest and all(escaped(part) == part for part in parts)
        wanted = folder = name if is_plain else escaped(name)
        number = 1
        while _folded(folder) in taken:
            number += 1
            folder = f"{wanted}-{number}"
        taken.add(_folded(folder))
        folders[name] = folder
    return folders


def _folded(name: str) -> str:
    """Equal for names that macOS and Windows take for one."""
    return as_text(name).casefold()


def _shortened(name: str, most_bytes: int) -> str:
    while len(os.fsencode(name := name[:most_bytes])) > most_bytes:
        name = name[:-1]
    return name
