"""Any layout to square images in one canonical order, so that the same images always give the same arrays."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fslcli.data.decode import open_picture, to_square
from fslcli.data.layouts import Item
from fslcli.errors import UserError
from fslcli.runtime.threads import CORES, in_threads
from fslcli.settings.images import SPLITS

MAX_CLASSES = 100_000
IMAGES_A_TASK, TINY_IMAGES_A_TASK, TINY_SIDE = 8, 64, 32
SAMPLE = 256


@dataclass(frozen=True)
class ConvertedSplit:
    classes: list[str]
    labels: np.ndarray
    rows: np.ndarray
    """Where each image lies in the spool."""
    identity: str
    """A hash of the pixels, as they were before resizing, and of their labels."""


class Spool:
    """Decoded images in the order they came, in a file, with a line for each in another. Both survive a kill."""

    def __init__(self, folder: Path, side: int, turns: int) -> None:
        self.path, self.index, self.side, self.turns = folder / "spool", folder / "index", side, turns
        self.members: dict[tuple[str, str], list[tuple[bytes, int]]] = {}
        self.path.touch()
        lines = self.index.read_text().split("\n")[:-1] if self.index.exists() else []
        whole = min(len(lines), self.path.stat().st_size // (3 * side**2)) // turns * turns
        os.truncate(self.path, whole * 3 * side**2)
        self.index.touch()
        os.truncate(self.index, sum(len(line) + 1 for line in lines[:whole]))
        self.count = 0
        for line in lines[:whole]:
            self._enrol(*json.loads(line))

    def _enrol(self, split: str, name: str, key: str) -> None:
        self.members.setdefault((split, name), []).append((bytes.fromhex(key), self.count))
        self.count += 1
        if len(self.members) > MAX_CLASSES:
            raise UserError(f"A data set may have at most {MAX_CLASSES:,} classes.")

    def fill(self, items: Iterable[Item], wanted_side: int, fit: str, advance: Callable[[int], None]) -> None:
        """Decode the items that are not here yet. With turns, each quarter turn of a class is a class of its own."""

        def decode(batch: list[Item]) -> tuple[list[tuple[str, str, str]], bytes]:
            entries, blocks = [], []
            for item in batch:
                image = open_picture(item.picture, wanted_side, item.origin)
                pixels, key = to_square(image, self.side, fit), hashlib.sha256(image.tobytes()).hexdigest()[:24]
                for turn in range(self.turns):
                    name = f"{item.name}@{90 * turn}" if self.turns > 1 else item.name
                    entries.append((item.split, name, f"{key}{turn:02}"))
                    blocks.append((np.rot90(pixels, turn) if turn else pixels).tobytes())
            return entries, b"".join(blocks)

        stream = islice(items, self.count // self.turns, None)
        # Tiny images are mostly Python's work, so more threads would only fight over the GIL.
        size, workers = (TINY_IMAGES_A_TASK, 1) if self.side <= TINY_SIDE else (IMAGES_A_TASK, CORES)
        with self.path.open("ab") as file, self.index.open("a", newline="") as index:
            for entries, pixels in in_threads(decode, iter(lambda: list(islice(stream, size)), []), workers):
                file.write(pixels)
                for entry in entries:
                    index.write(json.dumps(entry) + "\n")
                    self._enrol(*entry)
                advance(len(entries) // self.turns)

    def arrange(self, split_of: Callable[[str], str | None]) -> dict[str, ConvertedSplit]:
        """Order images, and classes too, by their pixels: layouts differ in both order and names."""
        pooled: dict[str, list[tuple[bytes, int]]] = {}
        for (_, name), members in self.members.items():
            pooled.setdefault(name, []).extend(members)
        for members in pooled.values():
            members.sort()
        splits: dict[str, ConvertedSplit] = {}
        for split in SPLITS:
            classes = sorted(
                (each for each in pooled if split_of(each) == split), key=lambda each: (pooled[each][0][0], each)
            )
            if classes:
                labels = np.repeat(np.arange(len(classes)), [len(pooled[each]) for each in classes])
                keys, rows = zip(*(member for each in classes for member in pooled[each]), strict=True)
                identity = hashlib.sha256(b"".join(keys) + labels.tobytes()).hexdigest()
                splits[split] = ConvertedSplit(classes, labels, np.array(rows), identity)
        return splits

    def read(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        shape = (self.side, self.side, 3)
        step = max(1, 2**24 // (3 * self.side**2))
        with self.path.open("rb", buffering=0) as file:
            for start in range(0, len(rows), step):
                block = np.empty((len(rows[start : start + step]), *shape), np.uint8)
                for image, row in zip(block, rows[start:], strict=False):
                    file.seek(int(row) * image.nbytes)
                    file.readinto(image.data)
                yield block


def stored_side(items: Iterable[Item], side: int) -> tuple[int, Iterable[Item]]:
    """Uniformly small images keep their size, and are enlarged a batch at a time when they are used.

    It looks at a sample of the items, and gives all of them back.
    """
    if isinstance(items, list):
        sample = items[:: max(1, len(items) // SAMPLE)]
    else:
        sample = list(islice(stream := iter(items), SAMPLE))
        items = chain(sample, stream)
    sizes = set()
    for item in sample:
        sizes.add(size := open_picture(item.picture, side, item.origin).size)
        if len(sizes) > 1 or size[0] != size[1] or size[0] >= side:
            return side, items
    if not sizes:
        raise UserError("The data set holds no images.")
    return sizes.pop()[0], items
