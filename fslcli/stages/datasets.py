"""From --dataset to an images file, converting once."""

import hashlib
import json
import shutil
import sys
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from fslcli.data.catalog import CATALOG, EMBEDDED, identify, published_splits
from fslcli.data.download import DOWNLOADS, fetch
from fslcli.data.layouts import Layout, recognise, signature
from fslcli.data.splitting import assign_splits
from fslcli.errors import UserError
from fslcli.runtime import team
from fslcli.runtime.progress import note, progress
from fslcli.settings.images import BackboneSpec
from fslcli.stages.run import REVISIONS, PathLike
from fslcli.store import hdf5
from fslcli.store.atomic import replacing
from fslcli.store.hdf5 import Blocks, Content, File, digest
from fslcli.store.workspace import Workspace


class MissingData(UserError):
    """Nothing says where a named set's files are."""


def images_for(
    workspace: Workspace,
    dataset: PathLike,
    spec: BackboneSpec,
    data: PathLike | None = None,
    download: bool = False,
    split_seed: int | None = None,
) -> File:
    """The set, at the size that a backbone takes. `split_seed` splits the user's own classes, if they are not."""
    path = _find_or_convert(workspace, dataset, spec, data, download, split_seed) if team.leads() else Path()
    return File(team.share(path))


def _find_or_convert(
    workspace: Workspace, dataset: PathLike, spec: BackboneSpec, data: PathLike | None, download: bool, seed: int | None
) -> Path:
    name, root = identify(dataset)
    known = None if root else name
    if data and (root or name in EMBEDDED):
        raise UserError(f"--data says where a named set's files are, and {dataset} needs none. Leave it out.")
    request = {"dataset": name, "side": spec.side, "fit": spec.fit, "split_seed": seed if root else None}

    if known in EMBEDDED:
        layout = Layout([], lambda: getattr(import_module("fslcli.data.embedded"), name)())
        source = " ".join(version(each) for each in ("matplotlib", "scikit-learn", "pillow"))
    else:
        remembered = _recall(workspace, name) if known else {}
        if data:
            root = Path(data).expanduser().resolve()
        elif known and remembered and Path(workspace.root / remembered["source"]).is_dir():
            root = (workspace.root / remembered["source"]).resolve()
        elif known and (converted := _converted_before(workspace, remembered, spec.side)):
            return converted
        root = root or _download(workspace, name, download)
        layout = recognise(root, known)
        source = hashlib.sha256("\n".join(signature(layout.files, root)).encode()).hexdigest()

    key = digest("images", REVISIONS["images"], request, source)
    if not (path := _cached(workspace, key)):
        with workspace.lock(key):
            path = _cached(workspace, key) or _convert(workspace, key, layout, request, known, root)
    if known and root:
        inside = root.is_relative_to(workspace.root.resolve())
        location = str(root.relative_to(workspace.root.resolve()) if inside else root)
        earlier = remembered["files"] if remembered.get("signature") == source else {}
        record = {"source": location, "signature": source, "files": earlier | {str(spec.side): path.name}}
        if record != remembered:
            _remember(workspace, name, record)
    return path


def _recall(workspace: Workspace, name: str) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads((workspace.root / ".sources" / f"{name}.json").read_text()))
    return {}


def _remember(workspace: Workspace, name: str, record: dict[str, Any]) -> None:
    with replacing(workspace.root / ".sources" / f"{name}.json") as draft:
        draft.write_text(json.dumps(record))


def _intact(path: Path) -> Path | None:
    with suppress(UserError):
        return path if File(path, "images").intact else None
    return None


def _cached(workspace: Workspace, key: str) -> Path | None:
    return _intact(workspace.root / record["file"]) if (record := _recall(workspace, key)) else None


def _converted_before(workspace: Workspace, remembered: dict[str, Any], side: int) -> Path | None:
    """When the source files are gone: the conversion for this size, or else the largest."""
    files = remembered.get("files", {})
    sides = sorted(files, key=lambda each: (int(each) != side, -int(each)))
    return next(filter(None, (_intact(workspace.root / files[each]) for each in sides)), None)


def _download(workspace: Workspace, name: str, agreed: bool) -> Path:
    source = DOWNLOADS[name]
    offer = f"{source.size}; {source.terms}"
    if not agreed and sys.stdin.isatty() and sys.stderr.isatty():
        print(f"Download {name} ({offer})? [y/N] ", end="", file=sys.stderr, flush=True)
        agreed = sys.stdin.readline().strip().lower() in ("y", "yes")
    if not agreed:
        raise MissingData(
            f"The files of {name} are needed. Give their folder with --data, or add --download ({offer})."
        )
    folder = workspace.root / "downloads" / digest(source.urls)[:8]
    with workspace.lock(digest(source.urls)):
        if not (folder / ".complete").exists():
            fetch(source, folder)
            (folder / ".complete").touch()
    return folder.resolve()


def _convert(
    workspace: Workspace, key: str, layout: Layout, request: dict[str, Any], known: str | None, root: Path | None
) -> Path:
    from fslcli.data.convert import Spool, stored_side

    name, seed = request["dataset"], request["split_seed"]
    items = layout.items()
    if isinstance(items, list):
        wanted = assign_splits({(item.split, item.name) for item in items}, known, seed, root)
        items = [item for item in items if item.name in wanted]
    scratch = workspace.scratch(key)
    scratch.mkdir(parents=True, exist_ok=True)
    total, turns = len(items) if isinstance(items, list) else None, known == "omniglot"
    side, stream = stored_side(items, request["side"])
    spool = Spool(scratch, side, 4 if turns else 1)
    with progress(f"Converting {name}", total, "image", spool.count // spool.turns) as advance:
        spool.fill(stream, request["side"], request["fit"], advance)
    unturned = {each: each.rpartition("@")[0] if turns else each for _, each in spool.members}
    assigned = assign_splits({(split, unturned[each]) for split, each in spool.members}, known, seed, root)
    splits = spool.arrange(lambda each: assigned.get(unturned[each]))

    arrays: dict[str, Any] = {}
    for split, part in splits.items():
        shape = (len(part.rows), spool.side, spool.side, 3)
        arrays[f"{split}/images"] = Blocks(shape, np.uint8, spool.read(part.rows))
        arrays[f"{split}/labels"] = part.labels
        # A class that its files only number gets a name that no other set's class has.
        arrays[f"{split}/classes"] = [
            f"{name}/{each}" if each.startswith(f"{split}#") else each for each in part.classes
        ]
    counts = tuple(len(part.rows) for part in splits.values())
    complete = bool(known) and CATALOG[name].images in ((), counts)
    if known and not complete:
        note(f"These files hold {sum(counts):,} images and the published {name} {sum(CATALOG[name].images):,}.")
    about = {
        "dataset": name,
        "complete": complete,
        "identity": {split: part.identity for split, part in splits.items()},
        "catalogued": bool(known and published_splits(known)),
    }
    hdf5.write(scratch / "draft", "images", Content(arrays, about), settings=request)
    # Named after its content, so that another layout of the same images lands on the same file.
    path = workspace.path_for("images", f"{name}-{spool.side}px", File(scratch / "draft").fingerprint)
    (scratch / "draft").replace(path)
    _remember(workspace, key, {"file": path.name})
    shutil.rmtree(scratch)
    return path
