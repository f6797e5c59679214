"""Photos that show a page's reader what each class looks like. A classifier holds no pixels."""

import os
from collections.abc import Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path

from fslcli.data.labels.photos import content_hashes
from fslcli.report.photos.predictions import Prediction
from fslcli.report.photos.sections import Example
from fslcli.store.exported import AnyClassifier
from fslcli.store.kinds import ClassifierFile
from fslcli.store.user_cache import UserCache

EXAMPLES_PER_CLASS = 3


def remember_places(paths: Mapping[str, str]) -> None:
    """`paths` is by content hash. They stay on this machine, since a classifier file is shared."""
    UserCache().put(
        {f"path {key}": os.fsencode(Path(path).absolute()) for key, path in paths.items()}
    )


class Examples:
    """Support photos that are still where `adapt` read them, or else the surest predictions."""

    def __init__(self, file: AnyClassifier) -> None:
        self.file = file
        self._surest: dict[str, list[tuple[float, str]]] = {}

    def consider(self, row: Prediction) -> None:
        if row.label and row.path and row.truth in (None, row.label):
            best = {*self._surest.get(row.label, ()), (row.probability or 0, row.path)}
            self._surest[row.label] = sorted(best, reverse=True)[:EXAMPLES_PER_CLASS]

    @cached_property
    def _cache(self) -> UserCache:
        return UserCache()

    @cached_property
    def _support(self) -> dict[str, list[str]]:
        """Each class's hashes. Those that cross-validation took for another class come last."""
        if not isinstance(self.file, ClassifierFile):
            return {}
        support, classes, members = self.file.support, self.file.class_names, dict[str, list[str]]()
        rows = zip(support.held_out != support.labels, support.labels, support.hashes, strict=False)
        for _, label, content in sorted(rows):
            members.setdefault(classes[label], []).append(content)
        return members

    def of_class(self, name: str) -> list[Example]:
        places = (
            (key, os.fsdecode(self._cache.get(f"path {key}") or b""))
            for key in self._support.get(name, ())
        )
        found = (
            Example(path, is_guess=False)
            for key, path in places
            if Path(path).is_file() and key in content_hashes([path])
        )
        guesses = [Example(path, is_guess=True) for _, path in self._surest.get(name, ())]
        return list(islice(found, EXAMPLES_PER_CLASS)) or guesses
