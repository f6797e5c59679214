"""From --dataset to an images file. A data set is converted once."""

import hashlib
import json
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fslcli.data.datasets.catalog import (
    CATALOG,
    EMBEDDED,
    EXPECTED_FILES,
    bare_name,
    folder_name,
    identify,
)
from fslcli.data.datasets.download import DOWNLOADS, fetch
from fslcli.data.datasets.items import Item, Layout
from fslcli.data.datasets.layouts import recognise, signature
from fslcli.data.datasets.splitting import splits_share_classes
from fslcli.data.images.folders import Skipped, walk
from fslcli.errors import UserError, unknown
from fslcli.pipeline.run import REVISIONS, PathLike
from fslcli.runtime import distributed
from fslcli.settings.episodes import NO_PARTS
from fslcli.settings.images import BackboneSpec, InputSettings
from fslcli.store import cache
from fslcli.store.atomic import replacing
from fslcli.store.cache import Entry, NotCached
from fslcli.store.chunks import ChunkStore
from fslcli.store.file import digest
from fslcli.store.kinds import ImagesFile
from fslcli.store.workspace import Workspace, readable_files
from fslcli.store.writing import Content

if TYPE_CHECKING:
    from fslcli.pipeline.datasets.conversion import Conversion

USER_SET_REVISION = 3
"""Raise it when a user's own files convert differently. They are then converted again, and if the
result is the same as before, everything that was made from it stays cached."""


class MissingData(UserError):
    """Nothing says where a data set's files are."""


class NotDownloaded(Exception):
    """What a dry workspace raises where another would start a download."""


class NotConverted(NotCached):
    """What a dry workspace raises where another would start this conversion."""

    def __init__(self, entry: Entry[ImagesFile], conversion: "Conversion", layout: Layout) -> None:
        super().__init__(entry)
        self.conversion, self.layout = conversion, layout


@dataclass(frozen=True)
class Dataset:
    """What --dataset, --data and --download ask for."""

    name: str
    """A catalogued set's, or the `folder_name` of the user's own."""
    folder: Path | None = None
    """Set for the user's own data set."""
    data: Path | None = None
    """A catalogued set's files, or the images that the lists in `folder` name."""
    download: bool = False
    is_given_by_name: bool = True
    """It was given as a name, and not as a path that leads through other folders."""
    reading: InputSettings = field(default_factory=InputSettings)
    """How the labels and pixels of the user's own set are read."""
    is_pool: bool = False
    """Its folder holds base images in any layout. Their labels are the folders that they lie in."""

    @classmethod
    def of(
        cls, dataset: PathLike, data: PathLike | None = None, download: bool = False
    ) -> "Dataset":
        """A name that is neither catalogued nor a folder may still be one that files carry."""
        name, folder = str(dataset), None
        with suppress(UserError):
            name, folder = identify(dataset)
        if folder:
            name = folder_name(name)
        if data and name in EMBEDDED:
            raise UserError(
                f"--data says where a set's files are, and {dataset} has none. Leave it out."
            )
        data = Path(data).expanduser().resolve() if data else None
        is_given_by_name = not folder or str(dataset) == name
        return cls(name, folder, data, download, is_given_by_name)

    @property
    def is_catalogued(self) -> bool:
        return self.name in CATALOG

    def require_exists(self) -> None:
        if not (self.folder or self.is_catalogued):
            raise unknown("data set or folder", self.name, CATALOG)


def images_for(
    workspace: Workspace,
    dataset: Dataset,
    spec: BackboneSpec,
    split_seed: int | None = None,
    force: bool = False,
) -> ImagesFile:
    """The data set at a backbone's input size.

    `split_seed` splits a folder that has no splits. `force` converts the set again.
    """
    dataset.require_exists()
    request: dict[str, Any] = {
        "dataset": bare_name(dataset.name),
        "side": spec.side,
        "fit": spec.fit,
        "split_seed": split_seed if dataset.folder else None,
    }
    if dataset.folder:
        request |= dataset.reading.model_dump(
            exclude={"fit", "size", "base_images"}, exclude_defaults=True
        )
    if dataset.is_pool:
        request["pool"] = True
    memory = _SourceMemory(workspace, dataset.name)
    root = layout = source_hash = converted = None
    if distributed.is_main():
        root = dataset.folder or dataset.data or memory.folder()
        if not root and dataset.name not in EMBEDDED and not (converted := memory.conversion(spec)):
            root = _download(workspace, dataset, memory.missing_data_message(spec))
        if not converted:
            layout, source_hash = _read_layout(dataset, root)
    converted, source_hash = distributed.broadcast((converted, source_hash))
    if converted:
        return ImagesFile(converted)

    def conversion() -> "Conversion":
        from fslcli.pipeline.datasets.conversion import Conversion

        name, seed = request["dataset"], request["split_seed"]
        return Conversion(name, dataset.is_catalogued, root, spec, seed, dataset.reading, workspace)

    def make(scratch: Path) -> Content | None:
        return conversion().run(ChunkStore(scratch), layout) if layout else None

    def label(file: ImagesFile) -> str:
        return f"{file.info.dataset}-{file.side}px"

    series = digest("images", REVISIONS["images"], request, source_hash)
    entry = Entry(ImagesFile, "", series, request, {}, label)
    if workspace.is_dry and layout and not cache.find(workspace, entry):
        raise NotConverted(entry, conversion(), layout)
    file = cache.get_or_make(workspace, entry, make, force)
    if root and dataset.is_catalogued and not workspace.is_dry:
        memory.record(root, str(source_hash), spec, file)
    return file


def _read_layout(dataset: Dataset, root: Path | None) -> tuple[Layout, str]:
    """The data set's files, and a hash that changes when any of them does."""
    if not root:
        versions = " ".join(map(version, ("matplotlib", "scikit-learn", "pillow")))
        return Layout([], lambda: _embedded(dataset.name)), versions
    if dataset.is_pool:
        found = walk(root, skipped := Skipped())
        items = [Item("base", "/".join(parts) or dataset.name, path) for parts, path in found]
        layout = Layout.listing(items, [], list(skipped.notes()))
    elif dataset.folder:
        layout = recognise(root, None, dataset.reading.columns, dataset.data)
    else:
        layout = recognise(root, dataset.name, dataset.reading.columns)
    lines = list(signature(layout.files, root))
    if dataset.folder or layout.revision:
        lines.append(f"revision {layout.revision} {USER_SET_REVISION if dataset.folder else 0}")
    return layout, hashlib.sha256("\n".join(lines).encode()).hexdigest()


def fixed_split_classes(dataset: Dataset) -> int:
    """How many classes the user's own data set has for --way all. No image is decoded."""
    found = {item[:2] for item in _read_layout(dataset, dataset.folder)[0].items()}
    if not splits_share_classes(found):
        raise UserError(NO_PARTS)
    return len({name for _, name in found})


def _embedded(name: str) -> list[Item]:
    from fslcli.data.datasets import embedded

    return embedded.glyphs() if name == "glyphs" else embedded.digits()


class _SourceMemory:
    """Where a catalogued set's files were last found, so that --data is needed only once."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.root, self.name = workspace.root, name
        self.path = workspace.sources / f"{name}.json"
        self.saved: dict[str, Any] = {}
        if name in CATALOG:
            with suppress(FileNotFoundError, ValueError):
                self.saved = dict(json.loads(self.path.read_text()))

    def folder(self) -> Path | None:
        if self.saved and (folder := self.root / self.saved["source"]).is_dir():
            return Path(folder).resolve()
        return None

    def conversion(self, spec: BackboneSpec) -> Path | None:
        """An earlier conversion that holds exactly what converting for `spec` would give."""
        names = self.saved.get("files", {}).values()
        for file in readable_files((self.root / name for name in names), ImagesFile):
            side, fit = file.settings.get("side", 0), file.settings.get("fit")
            # Small square images are stored as they are, for any input that is at least as large.
            is_unresized = file.side < side and file.side <= spec.side
            if (is_unresized or (side, fit) == (spec.side, spec.fit)) and file.intact:
                return file.path
        return None

    def missing_data_message(self, spec: BackboneSpec) -> str:
        if not self.saved:
            return f"The files of {self.name} are needed."
        return (
            f"The files of {self.name} are no longer in {self.root / self.saved['source']}, and "
            f"the workspace holds no copy at {spec.side} px with fit={spec.fit}."
        )

    def record(self, folder: Path, source_hash: str, spec: BackboneSpec, file: ImagesFile) -> None:
        root = self.root.resolve()
        earlier = self.saved["files"] if self.saved.get("signature") == source_hash else {}
        record = {
            # A download is found again after the workspace has been moved.
            "source": str(folder.relative_to(root) if folder.is_relative_to(root) else folder),
            "signature": source_hash,
            "files": earlier,
        }
        if file.path.name not in earlier.values():
            record["files"] = earlier | {f"{spec.side} {spec.fit}": file.path.name}
        if record != self.saved:
            with replacing(self.path) as draft:
                draft.write_text(json.dumps(record))


def _download(workspace: Workspace, dataset: Dataset, reason: str) -> Path:
    source, agreed = DOWNLOADS[dataset.name], dataset.download
    offer = f"{source.size}; {source.terms}"
    if not (agreed or workspace.is_dry) and sys.stdin.isatty() and sys.stderr.isatty():
        print(f"Download {dataset.name} ({offer})? [y/N] ", end="", file=sys.stderr, flush=True)
        agreed = sys.stdin.readline().strip().lower() in ("y", "yes")
    if not agreed:
        raise MissingData(
            f"{reason} Give their folder with --data, or add --download ({offer}).\n"
            f"The folder should hold {EXPECTED_FILES[dataset.name]}."
        )
    folder = workspace.downloads / digest(source.urls)[:8]
    if workspace.is_dry:
        if not (folder / ".complete").exists():
            raise NotDownloaded(dataset.name)
        return folder.resolve()
    with workspace.lock(digest(source.urls)):
        if not (folder / ".complete").exists():
            fetch(source, folder)
            (folder / ".complete").touch()
    return folder.resolve()
