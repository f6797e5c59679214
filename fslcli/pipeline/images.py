"""From --dataset to an images file. A data set is converted once."""

import hashlib
import json
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fslcli.data.catalog import CATALOG, EMBEDDED, identify, published_splits
from fslcli.data.download import DOWNLOADS, fetch
from fslcli.data.layouts import Item, Layout, recognise, signature
from fslcli.data.splitting import assign_splits
from fslcli.errors import UserError, unknown
from fslcli.pipeline.run import REVISIONS, PathLike
from fslcli.runtime import distributed
from fslcli.runtime.progress import note, progress
from fslcli.settings.images import BackboneSpec
from fslcli.store import cache
from fslcli.store.atomic import replacing
from fslcli.store.cache import Entry
from fslcli.store.chunks import ChunkStore
from fslcli.store.file import digest
from fslcli.store.info import ImagesInfo
from fslcli.store.kinds import ImagesFile
from fslcli.store.workspace import Workspace, readable_files
from fslcli.store.writing import Arrays, Content

if TYPE_CHECKING:
    from fslcli.data.convert import Converter

MAX_CLASSES = 100_000


class MissingData(UserError):
    """Nothing says where a data set's files are."""


@dataclass(frozen=True)
class Dataset:
    """What --dataset, --data and --download ask for."""

    name: str
    """A folder that is called like a catalogued set is named ./NAME, so the two never mix."""
    folder: Path | None = None
    """Set for the user's own data set."""
    data: Path | None = None
    download: bool = False
    is_bare_name: bool = True
    """It was given as a name, and not as a path that leads through other folders."""

    @classmethod
    def of(
        cls, dataset: PathLike, data: PathLike | None = None, download: bool = False
    ) -> "Dataset":
        """A name that is neither catalogued nor a folder may still be one that files carry."""
        name, folder = str(dataset), None
        with suppress(UserError):
            name, folder = identify(dataset)
        if folder and name in CATALOG:
            name = f"./{name}"
        if data and (folder or name in EMBEDDED):
            raise UserError(
                f"--data says where a named set's files are, and {dataset} needs none. Leave it out."
            )
        data = Path(data).expanduser().resolve() if data else None
        return cls(name, folder, data, download, is_bare_name=not folder or str(dataset) == name)

    @property
    def is_catalogued(self) -> bool:
        return self.name in CATALOG

    def require_exists(self) -> None:
        if not (self.folder or self.is_catalogued):
            raise unknown("data set or folder", self.name, CATALOG)


def images_for(
    workspace: Workspace, dataset: Dataset, spec: BackboneSpec, split_seed: int | None = None
) -> ImagesFile:
    """The data set at a backbone's input size. `split_seed` splits a folder that has no splits."""
    dataset.require_exists()
    request = {
        "dataset": dataset.name.removeprefix("./"),
        "side": spec.side,
        "fit": spec.fit,
        "split_seed": split_seed if dataset.folder else None,
    }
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

    def make(scratch: Path) -> Content | None:
        return _convert(ChunkStore(scratch), layout, dataset, request, root) if layout else None

    def label(file: ImagesFile) -> str:
        return f"{file.info.dataset}-{file.side}px"

    series = digest("images", REVISIONS["images"], request, source_hash)
    file = cache.get_or_make(workspace, Entry(ImagesFile, "", series, request, {}, label), make)
    if root and dataset.is_catalogued:
        memory.record(root, str(source_hash), spec, file)
    return file


def _read_layout(dataset: Dataset, root: Path | None) -> tuple[Layout, str]:
    """The data set's files, and a hash that changes when any of them does."""
    if not root:
        versions = " ".join(map(version, ("matplotlib", "scikit-learn", "pillow")))
        return Layout(
            [], lambda: getattr(import_module("fslcli.data.embedded"), dataset.name)()
        ), versions
    layout = recognise(root, dataset.name if dataset.is_catalogued else None)
    return layout, hashlib.sha256("\n".join(signature(layout.files, root)).encode()).hexdigest()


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
            f"The files of {self.name} are no longer in {self.root / self.saved['source']}, and the "
            f"workspace holds no copy at {spec.side} px with fit={spec.fit}."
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
    if not agreed and sys.stdin.isatty() and sys.stderr.isatty():
        print(f"Download {dataset.name} ({offer})? [y/N] ", end="", file=sys.stderr, flush=True)
        agreed = sys.stdin.readline().strip().lower() in ("y", "yes")
    if not agreed:
        raise MissingData(f"{reason} Give their folder with --data, or add --download ({offer}).")
    folder = workspace.downloads / digest(source.urls)[:8]
    with workspace.lock(digest(source.urls)):
        if not (folder / ".complete").exists():
            fetch(source, folder)
            (folder / ".complete").touch()
    return folder.resolve()


def _convert(
    store: ChunkStore, layout: Layout, dataset: Dataset, request: dict[str, Any], root: Path | None
) -> Content:
    from fslcli.data.convert import Converter, arrange, stored_side

    name, seed = request["dataset"], request["split_seed"]
    catalogued = name if dataset.is_catalogued else None
    items, total = layout.items(), None
    if isinstance(items, list):  # Check the classes before any image is decoded.
        wanted = assign_splits({(item.split, item.name) for item in items}, catalogued, seed, root)
        items = [item for item in items if item.name in wanted]
        total = len(items)
    side, items = stored_side(items, request["side"])
    converter = Converter(
        side, request["side"], request["fit"], 4 if catalogued == "omniglot" else 1
    )
    _decode(store, converter, items, total, name)

    stated, names, hashes = (
        store.read(array, store.end).tolist() for array in ("splits", "names", "hashes")
    )
    found = set(zip(stated, map(converter.unturned, names), strict=True))
    split_of = assign_splits(found, catalogued, seed, root)
    splits = arrange(names, hashes, lambda class_name: split_of.get(converter.unturned(class_name)))

    arrays: Arrays = {}
    for split, part in splits.items():
        arrays[f"{split}/images"] = store.take("images", part.rows)
        arrays[f"{split}/labels"] = part.labels
        # A class that the files only number gets a name that no other data set's class has.
        arrays[f"{split}/classes"] = [
            f"{name}/{class_name}" if class_name.startswith(f"{split}#") else class_name
            for class_name in part.classes
        ]
    counts = tuple(len(part.rows) for part in splits.values())
    complete = bool(catalogued) and CATALOG[name].images in ((), counts)
    if catalogued and not complete:
        published = sum(CATALOG[name].images)
        note(
            f"These files hold {sum(counts):,} images, and the published {name} has {published:,}."
        )
    info = ImagesInfo(
        dataset=name,
        complete=complete,
        identity={split: part.identity for split, part in splits.items()},
        catalogued=bool(catalogued and published_splits(catalogued)),
    )
    return Content(arrays, info)


def _decode(
    store: ChunkStore, converter: "Converter", items: Iterable[Item], total: int | None, name: str
) -> None:
    """Decode the items that the store does not hold yet."""
    end, classes = store.end, set()
    done = end // converter.turns
    with progress(f"Converting {name}", total, "image", done) as advance:
        for chunk in converter.decode(islice(items, done, None), advance):
            classes |= set(chunk["names"].tolist())
            if len(classes) > MAX_CLASSES:
                raise UserError(f"A data set may have at most {MAX_CLASSES:,} classes.")
            rows = range(end, end + len(chunk["images"]))
            store.save(rows, chunk)
            end = rows.stop
