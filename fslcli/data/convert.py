"""Any layout to square images in one canonical order, so that the same images always give the same arrays."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fslcli.data.decode import open_picture, to_square
from fslcli.data.layouts import Item
from fslcli.errors import UserError
from fslcli.runtime.threads import in_threads
from fslcli.settings.images import SPLITS

MAX_CLASSES = 100_000
ITEMS_A_TASK = 32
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
    """Decoded images in the order they came, in a file."""

    def __init__(
        self, path: Path, items: Iterable[Item], side: int, fit: str, turns: bool, advance: Callable[[int], None]
    ):
        self.path = path
        self.members: dict[tuple[str, str], list[tuple[bytes, int]]] = {}
        stream = iter(items)
        sample = items[:: max(1, len(items) // SAMPLE)] if isinstance(items, list) else []
        if not sample:
            sample = list(islice(stream, SAMPLE))
            stream = chain(sample, stream)
        self.side = _stored_side(sample, side)

        def decode(batch: list[Item]) -> list[tuple[str, str, bytes, np.ndarray]]:
            decoded = []
            for item in batch:
                image = open_picture(item.picture, side, item.origin)
                pixels, key = to_square(image, self.side, fit), hashlib.sha256(image.tobytes()).digest()[:12]
                for turn in range(4 if turns else 1):
                    name = f"{item.name}@{90 * turn}" if turns else item.name
                    decoded.append((item.split, name, key + bytes([turn]), np.rot90(pixels, turn)))
            return decoded

        self.count = 0
        with path.open("wb") as file:
            for batch in in_threads(decode, iter(lambda: list(islice(stream, ITEMS_A_TASK)), [])):
                for split, name, key, pixels in batch:
                    self.members.setdefault((split, name), []).append((key, self.count))
                    file.write(pixels.tobytes())
                    self.count += 1
                if len(self.members) > MAX_CLASSES:
                    raise UserError(f"A data set may have at most {MAX_CLASSES:,} classes.")
                advance(len(batch) // (4 if turns else 1))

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


def _stored_side(sample: list[Item], side: int) -> int:
    """Uniformly small images keep their size, and are enlarged a batch at a time when they are used."""
    sizes = set()
    for item in sample:
        sizes.add(size := open_picture(item.picture, side, item.origin).size)
        if len(sizes) > 1 or size[0] != size[1] or size[0] >= side:
            return side
    if not sizes:
        raise UserError("The data set holds no images.")
    return sizes.pop()[0]
