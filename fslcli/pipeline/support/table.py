"""A classifier's photos as one table, which --support, --rename and --remove edit."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fslcli.data.images.folders import REJECTED_FOLDER, Skipped, as_text, walk
from fslcli.data.labels.class_names import ClassMatcher, class_lines
from fslcli.data.labels.labelled import Labelled, LabelledImage, NoLabels, read_labelled
from fslcli.data.labels.photos import (
    UNLABELLED,
    Photos,
    check_support,
    content_hash,
    content_hashes,
    short_name,
    training_part,
    with_known_nesting,
)
from fslcli.errors import UserError, counted, short_list, unknown
from fslcli.pipeline.predict.seen import WITHOUT_HASHES
from fslcli.pipeline.run import PathLike
from fslcli.pipeline.support.in_memory import ImageFiles, is_path, sources_of
from fslcli.runtime.progress import print_notes
from fslcli.settings.images import InputSettings
from fslcli.store.file import digest
from fslcli.store.kinds import ClassifierFile


@dataclass(frozen=True)
class Edits:
    """What a command does to the photos of `classifier`, or to an empty table."""

    support: Any = None
    unlabeled: Any = None
    rename: Mapping[str, str] = field(default_factory=dict)
    remove: Sequence[PathLike] = ()
    classifier: ClassifierFile | None = None
    changes_settings: bool = False

    def if_any(self) -> "Edits | None":
        """None if the command is not about the user's own images."""
        if self.classifier or sources_of(self.support):
            return self
        if self.unlabeled is not None or self.rename or self.remove:
            raise UserError(
                "--unlabeled, --rename and --remove change a support set. Give one with --support, "
                "or name a classifier file."
            )
        return None


class SupportTable:
    """Nothing that is made from it depends on the order of the edits that led to it."""

    def __init__(self, edits: Edits, data: PathLike | None, settings: InputSettings) -> None:
        """Find the images, and print the classes, what changed and whatever was left out."""
        self.edits, self.classifier, self.settings = edits, edits.classifier, settings
        self.rows: dict[tuple[str, str], str] = {}
        """For each label and content hash, the photo's path or stored name."""
        self.unlabelled: dict[str, str] = {}
        self.files: dict[str, str] = {}
        """The photos that are at hand. Of the others, `classifier` has the features."""
        self.held_out: list[LabelledImage] = []
        """The labelled images of the splits that are not for training."""
        self._in_memory, self._has_table = ImageFiles(settings), False
        places = []
        if self.classifier:
            self._load(self.classifier)
            places.append(self.classifier.path.name)
        before, self._old_names = set(self.rows), {label for label, _ in self.rows}
        self.rows = {(self._renamed(old), key): name for (old, key), name in self.rows.items()}

        sources = sources_of(edits.support)
        places += [self._add(source, Path(data) if data else None) for source in sources]
        if unused := edits.rename.keys() - self._old_names:
            raise unknown("class in --rename", min(unused), sorted(self._old_names))
        for target in edits.remove:
            self._remove(str(target))
        if edits.unlabeled is not None:
            paths = self._in_memory.unlabelled(edits.unlabeled)
            self.unlabelled |= (pool := dict(zip(content_hashes(paths), paths, strict=True)))
            self.files = pool | self.files
        if self.classifier and (unhashed := self.classifier.support.without_perceptual_hash):
            print_notes([WITHOUT_HASHES] if unhashed - self.files.keys() else [])
        elif (
            before == self.rows.keys()
            and self.classifier
            and not (edits.unlabeled is not None or edits.changes_settings)
        ):
            raise UserError(
                "The classifier was already trained on these images and labels. Change it with "
                "--support, --unlabeled, --rename, --remove, --recall or --max-error."
            )
        where = " and ".join(places)
        check_support(self.photos, where, self._has_table and not self.classifier)
        sizes = Counter(label for label, _ in self.rows if label != REJECTED_FOLDER)
        print_notes(class_lines(f"Training on {where}", sizes))
        if count := len(self.rejected.hashes):
            print_notes([f"Remembering {counted(count, 'photo')} of no class, for --reject."])
        is_named = bool(sources) and is_path(sources[0])
        self.name = as_text(Path(sources[0]).resolve().stem) if is_named else "support"

    def _load(self, classifier: ClassifierFile) -> None:
        classifier.require_intact()
        if classifier.support.features is None:
            raise UserError(
                f"{classifier.path} ({classifier.info.method}) holds no features of its photos, "
                "so it cannot be edited. That is so for methods that train on the photos "
                "themselves, and for files from fsl 1.0.0. Put all of the photos in one folder, "
                "and run `fsl adapt --support FOLDER`. With the default method, the result can be."
            )
        support, rejected, classes = classifier.support, classifier.rejected, classifier.class_names
        for label, content, name in zip(support.labels, support.hashes, support.names, strict=True):
            self.rows[classes[label], content] = name
        for content, name in zip(rejected.hashes, rejected.names, strict=True):
            self.rows[REJECTED_FOLDER, content] = name
        self.unlabelled = dict.fromkeys(classifier.pool.hashes, "")

    def _renamed(self, label: str) -> str:
        return self.edits.rename.get(label, label)

    def _add(self, source: Any, data: Path | None) -> str:
        """A known photo takes the label that `source` gives it. Returns what to call the source."""
        if not is_path(source):
            where, images, rejected = "the given images", self._in_memory.labelled(source), []
        else:
            where, found = as_text(str(source)), self._read(Path(source), data)
            print_notes(found.notes)
            if not found.tables:
                found.images = with_known_nesting(found.images, Path(source), self.rows)
            (images, held_out), rejected = training_part(found, Path(source)), found.rejected
            self.held_out += [
                image._replace(label=self._renamed(image.label)) for image in held_out
            ]
            self._has_table |= bool(found.tables)
            if parts := sorted({image.part for image in images} - {""}):
                where = f"the part {' and '.join(parts)} of {where}"
        self._old_names |= {image.label for image in images}
        pairs = [(image.path, self._renamed(image.label)) for image in images]
        _check_spelling({label for _, label in pairs}, {label for label, _ in self.rows})
        # Of identical files, the first path by name is kept.
        pairs = sorted([*pairs, *((path, REJECTED_FOLDER) for path in rejected)], reverse=True)
        hashes = content_hashes(path for path, _ in pairs)
        new = {(label, key): path for (path, label), key in zip(pairs, hashes, strict=True)}
        if copies := len(pairs) - len(new):
            print_notes([f"Left out {counted(copies, 'file')} identical to another of its class."])
        # A photo that was copied out of _rejected/ into a class belongs to that class.
        for key in {key for label, key in new if label != REJECTED_FOLDER}:
            new.pop((REJECTED_FOLDER, key), None)
        given = {key: (label, path) for (label, key), path in new.items()}
        changes = [
            f"{short_name(given[key][1])} from {label} to {given[key][0]}"
            for label, key in self.rows
            if key in given and (label, key) not in new
        ]
        if changes:
            print_notes([f"Relabelled {counted(len(changes), 'photo')}: {short_list(changes)}"])
        self.rows = {row: name for row, name in self.rows.items() if row[1] not in given} | new
        self.files |= {key: path for key, (_, path) in given.items()}
        return where

    def _read(self, source: Path, data: Path | None) -> Labelled:
        names = {*self._old_names, *self.edits.rename.values()}
        if not self.classifier and len(sources_of(self.edits.support)) == 1 and _is_flat(source):
            names.add(as_text(source.resolve().name))  # It makes a classifier of one class.
        known = sorted(names - {REJECTED_FOLDER})
        try:
            return read_labelled(source, self.settings.columns, data, known=known)
        except NoLabels:
            # Beside the earlier photos, those of no class are enough.
            found = list(walk(source, Skipped(), (source.name,)))
            if not found or any(REJECTED_FOLDER not in parts for parts, _ in found):
                raise
            return Labelled([], rejected=[path for _, path in found])

    def _remove(self, target: str) -> None:
        """`target` is a class, a photo's file, or its name as the reports give it."""
        labels, name = {label for label, _ in self.rows}, as_text(target)
        if name in labels:
            rows = [row for row in self.rows if row[0] == name]
        elif Path(target).is_file():
            content = content_hash(target)
            if not (rows := [row for row in self.rows if row[1] == content]):
                raise UserError(f"--remove {name}: this file is not among the labelled photos.")
        else:
            named = {row: short_name(path) for row, path in self.rows.items()}
            rows = [row for row in named if f"/{named[row]}".endswith(f"/{short_name(name)}")]
            if not rows:
                raise unknown("class or photo in --remove", name, sorted(labels))
            if len({content for _, content in rows}) > 1:
                listing = short_list(named[row] for row in rows)
                raise UserError(f"--remove {name} fits several photos: {listing}. Give its file.")
        for row in rows:
            del self.rows[row]
        print_notes([f"Removed {name}: {counted(len(rows), 'photo')}."])

    @cached_property
    def photos(self) -> Photos:
        return Photos.of(
            {row: path for row, path in self.rows.items() if row[0] != REJECTED_FOLDER}
        )

    @cached_property
    def rejected(self) -> Photos:
        labelled = set(self.photos.hashes)
        return Photos.of({row: path for row, path in self.rows.items() if row[1] not in labelled})

    @property
    def pool(self) -> Photos | None:
        rows = {(UNLABELLED, content): path for content, path in self.unlabelled.items()}
        return Photos.of(rows) if rows else None

    @property
    def splits(self) -> dict[str, Photos]:
        return {"novel": self.photos} | ({"base": pool} if (pool := self.pool) else {})

    @property
    def content_hash(self) -> str:
        splits = self.splits.items()
        return digest(
            {name: (split.hashes, split.labels.tolist(), split.classes) for name, split in splits}
        )


def _is_flat(source: Path) -> bool:
    return source.is_dir() and all(
        parts in ((), (REJECTED_FOLDER,)) for parts, _ in walk(source, Skipped())
    )


def _check_spelling(labels: set[str], classes: set[str]) -> None:
    """`Owl`, `owl` and `birds/owl` may be one class, or several."""
    matcher = ClassMatcher(sorted(classes - {REJECTED_FOLDER}))
    for label in sorted(labels - classes):
        if alike := matcher.find(label):
            raise UserError(
                f"The classifier has the class '{alike[0]}', and the new images have '{label}'. "
                f"If these are one class, add --rename '{label}={alike[0]}'. Otherwise give "
                "either of them a name that tells them apart, with --rename."
            )
