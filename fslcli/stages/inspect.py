"""`fsl inspect`: what a file holds and came from, or what a workspace holds."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fslcli.errors import UserError
from fslcli.report import quality, text
from fslcli.stages.outcomes import outcome_of
from fslcli.stages.run import PathLike
from fslcli.store import backbones
from fslcli.store.hdf5 import KINDS, File
from fslcli.store.workspace import Workspace


def inspect(path: PathLike | None = None, *, workspace: PathLike | None = None, clean: bool = False) -> str:
    """Describe a file, or without one the workspace. `clean` first removes what is unfinished or held twice."""
    space = Workspace(workspace)
    if path and clean:
        raise UserError("--clean frees space in the whole workspace. Give it no file.")
    freed = [f"Freed {text.size(_clean(space))}."] if clean else []
    lines = _describe(File(path), space) if path else _list(space)
    return "".join(f"{text.printable(line)}\n" for line in [*freed, *lines])


def _summary(file: File) -> str:
    about = file.about
    if file.kind == "backbone":
        return ", ".join(
            filter(None, [backbones.title(file), about["recipe"], about["dataset"], f"{about['spec']['size']} px"])
        )
    if file.kind in ("images", "features"):
        counts = (
            f"{shape[0]:,} {name.partition('/')[0]}" for name, shape in file.shapes.items() if name.endswith("/labels")
        )
        return ", ".join(counts)
    if file.kind == "classifier":
        return f"{about['method']}, {file.shapes['classes'][0]} classes"
    return ""


def _line(file: File) -> str:
    summary = "damaged"
    with suppress(UserError, KeyError):
        summary = _summary(file)
    return f"{file.path.name}  {text.size(file.path.stat().st_size)}" + (f"  {summary}" if summary else "")


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _list(space: Workspace) -> Iterator[str]:
    files = space.files(*KINDS)
    if not files:
        yield f"{space.root} holds no files yet. `fsl pretrain` makes the first."
        return
    yield f"{space.root}: {len(files)} files, {text.size(sum(file.path.stat().st_size for file in files))}"
    present = {file.stated_fingerprint for file in files}
    children: dict[str | None, list[File]] = {}
    for file in files:
        parents = (
            file.inputs[role]["fingerprint"] for role in ("features", "backbone", "images") if role in file.inputs
        )
        children.setdefault(next((each for each in parents if each in present), None), []).append(file)

    def branch(parent: str | None, indent: str) -> Iterator[str]:
        below = children.pop(parent, [])
        for file in below:
            last = file is below[-1]
            yield f"{indent}{'└─ ' if last else '├─ '}{_line(file)}"
            yield from branch(file.stated_fingerprint, indent + ("   " if last else "│  "))

    yield from branch(None, "")
    for name, folder in (
        ("Unfinished work", space.unfinished),
        ("Features of single images", space.descriptors),
        ("Downloads", space.root / "downloads"),
    ):
        if size := _bytes_in(folder):
            yield f"{name}: {text.size(size)}"


def _describe(file: File, space: Workspace) -> Iterator[str]:
    yield f"{file.path}: {file.kind}, {text.size(file.path.stat().st_size)}" + (
        "" if file.intact else ", changed since it was written"
    )
    if summary := _summary(file):
        yield summary
    if file.kind == "results":
        row = outcome_of(file).row
        interval = "" if row.ci95 is None else f" ± {row.ci95:.2f}"
        kind = " (transductive)" if row.transductive else ""
        yield f"{row.method}{kind} on {row.dataset}: {row.accuracy:.2f}{interval}% over {row.episodes:,} episodes"
    if file.kind == "classifier":
        yield from quality.describe(file.about["report"])
    yield "Made with: " + ", ".join(f"{key} {value}" for key, value in file.provenance.items())
    if file.inputs:
        yield "Made from:"
        yield from _ancestry(file, space, "  ")
    yield "Arrays:"
    yield from (f"  /{name} {list(shape)}" for name, shape in file.shapes.items() if not name.startswith("weights/"))
    if weights := sum(name.startswith("weights/") for name in file.shapes):
        yield f"  /weights: {weights} tensors"
    yield "Settings:"
    yield from (f"  {key} = {value}" for key, value in file.settings.items())


def _ancestry(file: File, space: Workspace, indent: str) -> Iterator[str]:
    for role, expected in file.inputs.items():
        if role == "base_images" and expected == file.inputs["images"]:
            continue
        try:
            source = space.input_of(file, role)
        except UserError:
            yield f"{indent}{role}: {expected['path']} (gone or changed)"
        else:
            yield f"{indent}{role}: {_line(source)}"
            yield from _ancestry(source, space, indent + "  ")


def _clean(space: Workspace) -> int:
    """Remove unfinished work that no command is at, and results and labels that a longer file holds whole."""
    freed = 0
    for folder in sorted(space.unfinished.glob("*")):
        with space.lock(folder.name, wait=False) as taken:
            if taken and folder.exists():
                freed += _bytes_in(folder)
                shutil.rmtree(folder)
    series: dict[str, list[File]] = {}
    for file in space.files("results", "labels"):
        if "episode.count" in file.settings and file.intact:
            series.setdefault(file.series, []).append(file)
    for key, files in series.items():
        with space.lock(key, wait=False) as taken:
            for file in sorted(files, key=lambda file: file.settings["episode.count"])[:-1] if taken else []:
                freed += file.path.stat().st_size
                file.path.unlink()
    return freed
