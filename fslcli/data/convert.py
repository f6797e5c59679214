"""Any layout to square images in one canonical order, so that the same images always give the same arrays."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from fslcli.data.decode import open_picture, to_square
from fslcli.data.layouts import Item
from fslcli.errors import UserError
from fslcli.runtime.threads import CORES, thread_map
from fslcli.settings.images import SPLITS

IMAGES_PER_TASK, TINY_IMAGES_PER_TASK, TINY_SIDE = 8, 64, 32
CHUNK_BYTES, MAX_CHUNK_ROWS = 2**25, 4096
SAMPLE = 256


@dataclass(frozen=True)
class ConvertedSplit:
    classes: list[str]
    labels: np.ndarray
    rows: np.ndarray
    """Each image's number in the order of decoding."""
    identity: str
    """A hash of the pixels, as they were before resizing, and of their labels."""


@dataclass(frozen=True)
class Converter:
    side: int
    """The side that images are stored at."""
    backbone_side: int
    fit: str
    turns: int = 1
    """With 4, each quarter turn of a class is a class of its own."""

    def decode(
        self, items: Iterable[Item], advance: Callable[[int], None]
    ) -> Iterator[dict[str, np.ndarray]]:
        """Chunks of the arrays images, splits, names and hashes, with `turns` rows for each item."""
        # Decoding a tiny image is mostly Python's work, so more threads would only contend.
        is_tiny = self.side <= TINY_SIDE
        task_size, workers = (TINY_IMAGES_PER_TASK, 1) if is_tiny else (IMAGES_PER_TASK, CORES)
        chunk_rows = min(MAX_CHUNK_ROWS, CHUNK_BYTES // (3 * self.side**2))
        stream = iter(items)
        tasks = iter(lambda: list(islice(stream, task_size)), [])
        rows: list[_Row] = []
        for decoded in thread_map(self._decode_items, tasks, workers):
            rows += decoded
            advance(len(decoded) // self.turns)
            if len(rows) >= chunk_rows:
                yield _as_arrays(rows)
                rows = []
        if rows:
            yield _as_arrays(rows)

    def _decode_items(self, items: list[Item]) -> list["_Row"]:
        rows = []
        for item in items:
            image = open_picture(item.picture, self.backbone_side, item.origin)
            pixels = to_square(image, self.side, self.fit)
            content = hashlib.sha256(image.tobytes()).hexdigest()[:24]
            for turn in range(self.turns):
                name = f"{item.name}@{90 * turn}" if self.turns > 1 else item.name
                turned = np.rot90(pixels, turn) if turn else pixels
                rows.append(_Row(turned, item.split, name, f"{content}{turn:02}"))
        return rows

    def unturned(self, name: str) -> str:
        """The class's name in the files."""
        return name.rpartition("@")[0] if self.turns > 1 else name


class _Row(NamedTuple):
    image: np.ndarray
    split: str
    name: str
    hash: str


def _as_arrays(rows: list[_Row]) -> dict[str, np.ndarray]:
    images, splits, names, hashes = map(np.array, zip(*rows, strict=True))
    return {"images": images, "splits": splits, "names": names, "hashes": hashes}


def arrange(
    names: Iterable[str], hashes: Iterable[str], split_of: Callable[[str], str | None]
) -> dict[str, ConvertedSplit]:
    """Order images and classes by their pixels, since layouts differ in both order and names."""
    members: dict[str, list[tuple[bytes, int]]] = {}
    for row, (name, content) in enumerate(zip(names, hashes, strict=True)):
        members.setdefault(name, []).append((bytes.fromhex(content), row))
    for images in members.values():
        images.sort()
    splits: dict[str, ConvertedSplit] = {}
    for split in SPLITS:
        classes = [name for name in members if split_of(name) == split]
        classes.sort(key=lambda name: (members[name][0][0], name))
        if classes:
            labels = np.repeat(np.arange(len(classes)), [len(members[name]) for name in classes])
            keys, rows = zip(*(image for name in classes for image in members[name]), strict=True)
            identity = hashlib.sha256(b"".join(keys) + labels.tobytes()).hexdigest()
            splits[split] = ConvertedSplit(classes, labels, np.array(rows), identity)
    return splits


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
