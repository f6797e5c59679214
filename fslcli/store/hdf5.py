"""How our HDF5 files are written and read. docs/files.md describes each kind."""

import hashlib
import json
import math
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fslcli import __version__
from fslcli.errors import UserError

FORMAT_VERSION = 1
KINDS = ("images", "backbone", "features", "labels", "results", "classifier")
BLOCK_BYTES = 2**25
MAX_EXPANSION = 200
"""How many times larger than its file an array may claim to be."""


@dataclass(frozen=True)
class Blocks:
    """An array too large to hold, given as consecutive blocks of rows."""

    shape: tuple[int, ...]
    dtype: Any
    blocks: Iterable[np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


Arrays = Mapping[str, np.ndarray | Blocks | list[str]]


@dataclass(frozen=True)
class Content:
    arrays: Arrays
    about: dict[str, Any]
    """Facts that readers need. They count towards the fingerprint."""
    provenance: dict[str, Any] = field(default_factory=dict)
    """Device, precision and timings, which do not."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def in_blocks(array: Any) -> Iterator[np.ndarray]:
    rows = max(1, BLOCK_BYTES // max(1, math.prod(array.shape[1:]) * array.dtype.itemsize))
    return (array[start : start + rows] for start in range(0, len(array), rows))


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open any HDF5 file, ours or not, for reading."""
    if not path.is_file():
        raise UserError(f"{path} is a folder, not a file." if path.is_dir() else f"{path} does not exist.")
    try:
        # Files never change once named, and HDF5's locks fail on many cluster file systems.
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except PermissionError:
        raise
    except (OSError, KeyError) as error:
        cause = "is empty" if path.stat().st_size == 0 else f"is not a whole HDF5 file ({error})"
        raise UserError(f"{path} {cause}. Make it or copy it again.") from None


def _links(file: h5py.File) -> dict[str, Any]:
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    return links


def dataset(file: h5py.File, name: str) -> h5py.Dataset:
    """A dataset that lies within the file and whose size is believable."""
    node = file
    for part in name.split("/"):
        link = node.get(part, getlink=True) if isinstance(node, h5py.Group) else None
        if link is None:
            raise UserError(f"{file.filename} has no /{name}.")
        if not isinstance(link, h5py.HardLink):
            raise UserError(f"{file.filename}: /{name} is a link, and links are not followed.")
        node = node[part]
    if not isinstance(node, h5py.Dataset) or node.is_virtual or node.external or node.shape is None:
        raise UserError(f"{file.filename}: /{name} is not an array stored in the file.")
    if math.prod(node.shape) * node.dtype.itemsize > MAX_EXPANSION * Path(file.filename).stat().st_size + BLOCK_BYTES:
        raise UserError(f"{file.filename}: /{name} claims the shape {node.shape}, far more than the file holds.")
    return node


def _array_names(file: h5py.File) -> list[str]:
    return sorted(
        name
        for name, link in _links(file).items()
        if not isinstance(link, h5py.HardLink) or isinstance(file[name], h5py.Dataset)
    )


def _fingerprint(file: h5py.File) -> str:
    hasher = hashlib.sha256(str(file.attrs.get("about", "")).encode())
    for name in _array_names(file):
        array = dataset(file, name)
        hasher.update(f"{name} {array.shape} {array.dtype.str}".encode())
        for block in in_blocks(array) if array.ndim else [np.asarray(array[()])]:
            hasher.update(b"\0".join(block.flat) if block.dtype == object else np.ascontiguousarray(block).data)
    return hasher.hexdigest()


class File:
    """One of our files. Opening it reads the root attributes only."""

    def __init__(self, path: str | Path, *kinds: str) -> None:
        self.path = Path(path)
        with open_hdf5(self.path) as file:
            self._attributes = dict(file.attrs)
        self.kind = str(self._attributes.get("kind"))
        version = self._attributes.get("format_version")
        if not isinstance(version, int | np.integer) or (version <= FORMAT_VERSION and self.kind not in KINDS):
            raise UserError(f"{path} is not a file of fsl's. `fsl import` reads other tools' features and checkpoints.")
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}, and this fsl reads {FORMAT_VERSION}. Upgrade fsl.")
        if kinds and self.kind not in kinds:
            raise UserError(f"{path} holds {self.kind}, but {' or '.join(kinds)} is needed here.")
        # Features are plain enough to be written by hand, with nothing but the two attributes above.
        if self.kind != "features" and not {"about", "fingerprint"} <= self._attributes.keys():
            raise UserError(f"{path} is damaged: it lacks the attributes that fsl gives a {self.kind} file.")
        self.key = str(self._attributes.get("key", ""))
        self.series = str(self._attributes.get("series", ""))
        self.stated_fingerprint = str(self._attributes.get("fingerprint", ""))
        self.settings, self.inputs = self._table("settings"), self._table("inputs")
        self.about, self.provenance = self._table("about"), self._table("provenance")

    def _table(self, name: str) -> dict[str, Any]:
        with suppress(ValueError, TypeError):
            if isinstance(table := json.loads(self._attributes.get(name, "{}")), dict):
                return table
        raise UserError(f"{self.path} is damaged: its attribute '{name}' is not a JSON object.")

    @cached_property
    def fingerprint(self) -> str:
        """The hash of the content. It is computed again if the file was touched since it was written."""
        written = self._attributes.get("written")
        if self.path.stat().st_mtime == written:
            return self.stated_fingerprint
        with open_hdf5(self.path) as file:
            actual = _fingerprint(file)
        if actual == self.stated_fingerprint and written:
            with suppress(OSError):  # A plain copy: spare later commands the hashing, if the file may be touched.
                os.utime(self.path, (written, written))
        return actual

    @property
    def intact(self) -> bool:
        return self.fingerprint == self.stated_fingerprint

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        with open_hdf5(self.path) as file:
            return {name: dataset(file, name).shape for name in _array_names(file)}

    def read(self, name: str, rows: Any = ()) -> np.ndarray:
        with open_hdf5(self.path) as file:
            return np.asarray(dataset(file, name)[rows])

    def read_group(self, group: str) -> dict[str, np.ndarray]:
        with open_hdf5(self.path) as file:
            names = [name for name in _array_names(file) if name.startswith(f"{group}/")]
            return {name.removeprefix(f"{group}/"): np.asarray(dataset(file, name)[()]) for name in names}

    def read_names(self, name: str) -> list[str]:
        return [each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in self.read(name)]

    def map(self, name: str) -> np.ndarray:
        """An array that stays in the page cache. Writes to it never reach the file."""
        with open_hdf5(self.path) as file:
            array = dataset(file, name)
            offset = array.id.get_offset()
            if offset is None or offset % array.dtype.itemsize or array.dtype == object:
                return np.asarray(array[()])
            return np.asarray(np.memmap(self.path, array.dtype, "c", offset, array.shape))


def _seal(path: Path, written: int) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    os.utime(path, (written, written))


def write(path: Path, kind: str, content: Content, **attributes: str | Mapping[str, Any]) -> None:
    """Write a draft, which the caller renames into place."""
    needed = sum(getattr(array, "nbytes", 0) for array in content.arrays.values()) + 2**20
    if needed > (free := shutil.disk_usage(path.parent).free):
        raise UserError(
            f"The {kind} file needs {needed / 1e6:,.0f} MB, and the disk of {path.parent} has {free / 1e6:,.0f} MB "
            "free. Free some space and run the same command again."
        )
    # The file is dated a little in the past, so that any later edit shows, even on a clock of 2-second ticks.
    written = int(time.time()) // 2 * 2 - 4
    tables = {"about": content.about, "provenance": {"fslcli": __version__} | content.provenance, **attributes}
    # Through a Python file, a failed write is an OSError with its errno, whenever HDF5 happens to flush.
    with path.open("wb+") as raw, h5py.File(raw, "w", alignment_threshold=4096, alignment_interval=64) as file:
        file.attrs.update(kind=kind, format_version=FORMAT_VERSION, written=written)
        file.attrs.update({name: each if isinstance(each, str) else json.dumps(each) for name, each in tables.items()})
        for name, array in content.arrays.items():
            if isinstance(array, Blocks):
                target, start = file.create_dataset(name, array.shape, array.dtype), 0
                for block in array.blocks:
                    target[start : start + len(block)] = block
                    start += len(block)
            else:
                file.create_dataset(name, data=array, dtype=h5py.string_dtype() if isinstance(array, list) else None)
    with open_hdf5(path) as file:
        fingerprint = _fingerprint(file)
    _amend(path, fingerprint=fingerprint)


def _amend(path: Path, **attributes: str) -> None:
    with path.open("rb+") as raw, h5py.File(raw, "r+") as file:
        file.attrs.update(attributes)
        written = int(file.attrs["written"])
    _seal(path, written)


def reference(source: File, folder: Path) -> dict[str, str]:
    """How a file in `folder` names one of its inputs."""
    return {"path": os.path.relpath(source.path.resolve(), folder.resolve()), "fingerprint": source.fingerprint}


def copy(source: File, draft: Path) -> None:
    """Copy a file to another folder, where its inputs can still be found."""
    shutil.copyfile(source.path, draft)
    inputs = {
        role: each | {"path": os.path.relpath(source.path.resolve().parent / each["path"], draft.resolve().parent)}
        for role, each in source.inputs.items()
    }
    _amend(draft, inputs=json.dumps(inputs))
