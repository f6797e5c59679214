"""Converting a data set's files to the content of an images file."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from fslcli.data.datasets.catalog import CATALOG, published_splits
from fslcli.data.datasets.convert import Converter, arrange, duplicate_rows, stored_side
from fslcli.data.datasets.items import Item, Layout
from fslcli.data.datasets.splitting import (
    assign_splits,
    has_other_split_sizes,
    misplaced_classes,
    splits_share_classes,
)
from fslcli.data.images.deep import range_of_set
from fslcli.data.labels.class_names import class_lines
from fslcli.errors import UserError, counted, short_list
from fslcli.pipeline.datasets.image_paths import record_paths
from fslcli.runtime.progress import print_notes, progress
from fslcli.settings.images import SPLITS, BackboneSpec, Decoding, InputSettings, ValueRange
from fslcli.store.chunks import ChunkStore
from fslcli.store.info import ImagesInfo
from fslcli.store.workspace import Workspace
from fslcli.store.writing import Arrays, Content

MAX_CLASSES = 100_000


def decoding_for(
    paths: list[str], pixel_range: ValueRange | None, channels: tuple[int, ...] = ()
) -> Decoding:
    """Unless the user chose a range, this reads all images that have over 8 bits."""
    notes: list[str] = []
    pixel_range = pixel_range or range_of_set(paths, notes, channels)
    print_notes(notes)
    return Decoding(pixel_range=pixel_range, channels=channels, finds_channels=True)


@dataclass(frozen=True)
class Conversion:
    name: str
    is_catalogued: bool
    """A catalogued set keeps its published pixels and rows, duplicates included."""
    root: Path | None
    spec: BackboneSpec
    split_seed: int | None
    reading: InputSettings
    workspace: Workspace

    def run(self, store: ChunkStore, layout: Layout) -> Content:
        print_notes(earlier := list(layout.notes))
        converter, items = self.converter_for(self.wanted_items(layout), layout)
        self._decode(store, converter, items, len(items) if isinstance(items, list) else None)
        print_notes(layout.notes[len(earlier) :])  # A stream counts what it leaves out as it goes.
        return self._content(store, items, converter.turns)

    def wanted_items(self, layout: Layout) -> Iterable[Item]:
        """Where the items come as a list, this checks the classes before any image is decoded."""
        items = layout.items()
        if not isinstance(items, list):
            return items
        plain_name = self._unturned if layout.is_turned else str
        wanted = self._assign({(item.split, plain_name(item.name)) for item in items})
        return [item for item in items if plain_name(item.name) in wanted]

    def converter_for(
        self, items: Iterable[Item], layout: Layout
    ) -> tuple[Converter, Iterable[Item]]:
        """The converter that suits these items, and the items again."""
        decoding = self._decoding(items)
        side, items = stored_side(items, self.spec.side, decoding)
        turns = 4 if self._has_turns and not layout.is_turned else 1
        return Converter(side, self.spec.side, self.spec.fit, decoding, turns), items

    def class_sizes(
        self, found: Counter[tuple[str, str]], layout: Layout, turns: int
    ) -> dict[str, Counter[str]]:
        """By split, the classes that these counts of (stated split, class) will give."""
        plain_name = self._unturned if layout.is_turned else str
        assigned = self._assign({(split, plain_name(name)) for split, name in found})
        sizes: dict[str, Counter[str]] = {}
        for (_, name), count in found.items():
            if split := assigned.get(plain_name(name)):
                names = [f"{name}@{90 * turn}" for turn in range(turns)] if turns > 1 else [name]
                sizes.setdefault(split, Counter()).update(dict.fromkeys(names, count))
        return sizes

    @property
    def _has_turns(self) -> bool:
        return self.is_catalogued and self.name == "omniglot"

    def _unturned(self, class_name: str) -> str:
        return class_name.rpartition("@")[0] if self._has_turns else class_name

    def _assign(self, found: set[tuple[str, str]]) -> dict[str, str]:
        catalogued_name = self.name if self.is_catalogued else None
        return assign_splits(found, catalogued_name, self.split_seed, self.root)

    def _decoding(self, items: Iterable[Item]) -> Decoding | None:
        if self.is_catalogued:
            return None
        paths = [str(item.picture) for item in items] if isinstance(items, list) else []
        return decoding_for(paths, self.reading.value_range, self.reading.channels)

    def _decode(
        self, store: ChunkStore, converter: Converter, items: Iterable[Item], total: int | None
    ) -> None:
        """Decode the items that the store does not hold yet."""
        end, classes = store.end, set()
        done = end // converter.turns
        with progress(f"Converting {self.name}", total, "image", done) as advance:
            files = total - done if total else 0
            for chunk in converter.decode(islice(items, done, None), advance, files):
                classes |= set(chunk["names"].tolist())
                if len(classes) > MAX_CLASSES:
                    raise UserError(f"A data set may have at most {MAX_CLASSES:,} classes.")
                rows = range(end, end + len(chunk["images"]))
                store.save(rows, chunk)
                end = rows.stop

    def _content(self, store: ChunkStore, items: Iterable[Item], turns: int) -> Content:
        stated, names, hashes = (
            store.read(array, store.end).tolist() for array in ("splits", "names", "hashes")
        )
        found = set(zip(stated, map(self._unturned, names), strict=True))
        assigned = self._assign(found)

        def split_of(class_name: str) -> str | None:
            return assigned.get(self._unturned(class_name))

        duplicates = {} if self.is_catalogued else duplicate_rows(names, hashes, split_of)
        print_notes(_duplicate_notes(duplicates, names))
        splits = arrange(names, hashes, split_of, duplicates)
        record_paths(self.workspace, self.root, items, turns, splits)
        arrays: Arrays = {}
        for split, part in splits.items():
            arrays[f"{split}/images"] = store.take("images", part.rows)
            arrays[f"{split}/labels"] = part.labels
            # A class that the files only number gets a name that no other data set's class has.
            arrays[f"{split}/classes"] = [
                f"{self.name}/{name}" if name.startswith(f"{split}#") else name
                for name in part.classes
            ]
        if self._has_parts(found):
            # A photo that is in several parts counts for the earliest, so it is never tested.
            parts = np.array([SPLITS.index(split) if split else 0 for split in stated], np.int8)
            np.minimum.at(parts, list(duplicates.values()), parts[list(duplicates)])
            arrays["novel/parts"] = parts[splits["novel"].rows]
        elif not self.is_catalogued and len(found) > len(assigned):
            print_notes([f"The parts of {self.name} have the same classes, so they are pooled."])
        counts = tuple(len(part.rows) for part in splits.values())
        if self.is_catalogued:
            print_notes(self._departures(found, assigned, counts))
        else:
            for split, part in splits.items():
                sizes = Counter(part.classes[label] for label in part.labels)
                print_notes(class_lines(f"{self.name}, {split} split", sizes))
        info = ImagesInfo(
            dataset=self.name,
            complete=self.is_catalogued and CATALOG[self.name].images in ((), counts),
            identity={split: part.identity for split, part in splits.items()},
            catalogued=bool(self.is_catalogued and published_splits(self.name)),
        )
        return Content(arrays, info)

    def _has_parts(self, found: set[tuple[str, str]]) -> bool:
        """Whether the stated splits divide each class's images, and no classes are split off."""
        is_whole = not self.is_catalogued and self.split_seed is None
        return is_whole and splits_share_classes(found)

    def _departures(
        self, found: set[tuple[str, str]], assigned: dict[str, str], counts: tuple[int, ...]
    ) -> Iterable[str]:
        """How the files differ from the published set."""
        published = CATALOG[self.name].images
        misplaced = [] if splits_share_classes(found) else misplaced_classes(self.name, found)
        if misplaced:
            used = "The published one" if assigned == published_splits(self.name) else "Theirs"
            yield (
                f"The split in these files differs from the published split of {self.name}, in "
                f"{short_list(misplaced, 3)}. {used} is used."
            )
        if published and sum(counts) != sum(published):
            yield (
                f"These files hold {sum(counts):,} images, and the published {self.name} has "
                f"{sum(published):,}."
            )
        elif has_other_split_sizes(self.name, counts) and not misplaced:
            yield f"The split in these files differs from the published split of {self.name}."


def _duplicate_notes(duplicates: dict[int, int], names: list[str]) -> Iterable[str]:
    if duplicates:
        yield f"Left out {counted(len(duplicates), 'duplicate image')}."
    pairs = Counter((names[row], names[kept]) for row, kept in duplicates.items())
    if across := [
        f"{count:,} in {name} (kept in {other})"
        for (name, other), count in pairs.most_common()
        if name != other
    ]:
        yield f"Some were in two classes: {short_list(across)}"
